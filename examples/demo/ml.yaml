# A team that wants nine pods and may have eight. The audit trail shows the refusals.
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Space
metadata: {name: ml-notebooks}
spec: {account: ml}
---
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Space
metadata: {name: ml-training}
spec: {account: ml}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: notebook, namespace: ml-notebooks}
spec:
  replicas: 2
  selector: {matchLabels: {app: notebook}}
  template:
    metadata: {labels: {app: notebook}}
    spec:
      containers:
      - {name: notebook, image: "registry.k8s.io/pause:3.10", resources: {limits: {cpu: "1", memory: 4Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: trainer, namespace: ml-training}
spec:
  replicas: 7
  selector: {matchLabels: {app: trainer}}
  template:
    metadata: {labels: {app: trainer}}
    spec:
      containers:
      - {name: trainer, image: "registry.k8s.io/pause:3.10", resources: {limits: {cpu: "2", memory: 8Gi}}}
