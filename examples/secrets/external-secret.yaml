apiVersion: external-secrets.io/v1
kind: ExternalSecret
metadata: {name: db}
spec:
  secretStoreRef: {kind: ClusterSecretStore, name: demo}
  dataFrom:
  - extract: {key: teams/green/db}
  target:
    template:
      data:
        url: "postgres://{{ .user }}:{{ .password }}@db"
