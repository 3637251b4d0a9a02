# A tenant's own rules for one Space: kubectl apply -n SPACE -f space-policy.yaml
apiVersion: stallage.dev/v1alpha1
kind: SpacePolicy
metadata:
  name: production
spec:
  mutate:
  - resources: [pods]
    labels: {environment: production}
    jsonPatch:
    - {op: add, path: /spec/enableServiceLinks, value: false}
  enforce:
    images: {requireDigest: true}
    metadata:
    - resources: [deployments.apps]
      labels: {required: [owner]}
