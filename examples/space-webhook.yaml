# Needs `spec.webhooks.enabled: true` on the Account.
apiVersion: stallage.dev/v1alpha1
kind: SpaceWebhook
metadata:
  name: sidecars
  namespace: blue-web
spec:
  type: Mutating
  certificateSecret: injector-tls   # Stallage issues it: mount it in the server
  webhooks:
  - name: sidecars.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig:
      service: {namespace: blue-web, name: injector, path: /mutate}
    objectSelector:
      matchLabels: {inject: "true"}
    rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
