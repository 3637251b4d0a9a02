# Stricter than an Account's default isolation, which also admits ingress controllers, monitoring and the other pods
# that no Account owns: only the Spaces of the same Account can reach a Space's pods.
apiVersion: config.kiosk.sh/v1alpha1
kind: Template
metadata:
  name: isolation
resources:
  manifests:
  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata:
      name: same-account-only
    spec:
      podSelector: {}
      policyTypes: [Ingress]
      ingress:
      - from:
        - namespaceSelector:
            matchLabels:
              kiosk.sh/account: ${account}
