# The policy house-rules refuses both of these.
apiVersion: v1
kind: Pod
metadata: {name: debug, namespace: shop-staging}
spec:
  containers:
  - {name: shell, image: "busybox:1.37"}
---
apiVersion: v1
kind: Service
metadata: {name: storefront, namespace: shop-staging}
spec:
  type: NodePort
  selector: {app: storefront}
  ports: [{port: 80}]
