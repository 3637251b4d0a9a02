# What the demo's administrator shares among the teams, beside the Templates in ../templates.
apiVersion: stallage.dev/v1alpha1
kind: AccountPolicy
metadata:
  name: house-rules
  labels: {example.com/demo: "true"}
spec:
  accountSelector:
    matchLabels: {example.com/demo: "true"}
  mutate:
  - resources: [pods]
    labels: {example.com/account: "${ACCOUNT}"}
  enforce:
    images: {allowed: ["registry.k8s.io/*"]}
    services: {types: [ClusterIP]}
---
apiVersion: external-secrets.io/v1
kind: ClusterSecretStore
metadata: {name: company}
spec:
  provider:
    fake:
      data:
      - {key: teams/shop/database, value: '{"user": "shop", "password": "not-a-real-one"}'}
