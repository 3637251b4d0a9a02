# A team with a fault to find: the store has no such key.
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Space
metadata: {name: payments-api}
spec: {account: payments}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway, namespace: payments-api}
spec:
  replicas: 3
  selector: {matchLabels: {app: gateway}}
  template:
    metadata: {labels: {app: gateway}}
    spec:
      containers:
      - {name: gateway, image: "registry.k8s.io/pause:3.10", resources: {limits: {cpu: 500m, memory: 1Gi}}}
---
apiVersion: external-secrets.io/v1
kind: ExternalSecret
metadata: {name: card-processor, namespace: payments-api}
spec:
  secretStoreRef: {kind: ClusterSecretStore, name: company}
  dataFrom:
  - extract: {key: teams/payments/card-processor}
