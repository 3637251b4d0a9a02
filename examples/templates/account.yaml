# An Account whose Spaces arrive with a strict NetworkPolicy and default limits, and whose member can deploy Templates.
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Account
metadata:
  name: teal
spec:
  subjects:
  - {kind: User, name: grace, apiGroup: rbac.authorization.k8s.io}
  space:
    clusterRole: kiosk-space-admin
    templateInstances:
    - spec: {template: isolation, sync: true}
    - spec:
        template: default-limits
        sync: true
        parameters: [{name: MEMORY, value: 512Mi}]
  roleBindings:
  - clusterRole: stallage-instance-edit
    subjects:
    - {kind: User, name: grace, apiGroup: rbac.authorization.k8s.io}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: teal-template-view
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stallage-template-view}
subjects:
- {kind: User, name: grace, apiGroup: rbac.authorization.k8s.io}
