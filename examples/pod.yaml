apiVersion: v1
kind: Pod
metadata:
  name: job
  namespace: blue-jobs
spec:
  containers:
  - name: job
    image: registry.k8s.io/pause:3.10
    resources:
      limits: {cpu: 100m}
