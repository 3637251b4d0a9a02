# Limits over all of the Account's Spaces together. spec.quota is written like the spec of a ResourceQuota.
apiVersion: config.kiosk.sh/v1alpha1
kind: AccountQuota
metadata:
  name: blue
spec:
  account: blue
  quota:
    hard:
      pods: "2"
      limits.cpu: "4"
