# A team of one. Its member may create Spaces, and administers each of them.
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Account
metadata:
  name: blue
spec:
  subjects:
  - {kind: User, name: blue-dev, apiGroup: rbac.authorization.k8s.io}
  space:
    clusterRole: kiosk-space-admin   # admin, plus deleting the Space
