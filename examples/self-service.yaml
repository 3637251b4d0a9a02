# Lets everyone ask for Spaces. Stallage grants them only to members of an Account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kiosk-edit
roleRef: {kind: ClusterRole, name: kiosk-edit, apiGroup: rbac.authorization.k8s.io}
subjects:
- {kind: Group, name: system:authenticated, apiGroup: rbac.authorization.k8s.io}
