# A team that is close to its limit on memory.
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Space
metadata: {name: search-index}
spec: {account: search}
---
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Space
metadata: {name: search-api}
spec: {account: search}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: indexer, namespace: search-index}
spec:
  replicas: 3
  selector: {matchLabels: {app: indexer}}
  template:
    metadata: {labels: {app: indexer}}
    spec:
      containers:
      - {name: indexer, image: "registry.k8s.io/pause:3.10", resources: {limits: {cpu: "1", memory: 6Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: query, namespace: search-api}
spec:
  replicas: 3
  selector: {matchLabels: {app: query}}
  template:
    metadata: {labels: {app: query}}
    spec:
      containers:
      - {name: query, image: "registry.k8s.io/pause:3.10", resources: {limits: {cpu: 250m, memory: 1Gi}}}
