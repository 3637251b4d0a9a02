# An administrator shares one store, and grants an Account its part of it.
apiVersion: external-secrets.io/v1
kind: ClusterSecretStore
metadata: {name: demo}
spec:
  provider:
    fake:
      data:
      - {key: teams/green/db, value: '{"user": "green", "password": "swordfish"}'}
      - {key: teams/red/db, value: '{"user": "red", "password": "not-for-green"}'}
---
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Account
metadata: {name: green}
spec:
  subjects: [{kind: User, name: green, apiGroup: rbac.authorization.k8s.io}]
  secrets:
    stores: [{name: demo, keyPrefixes: [teams/green/]}]
