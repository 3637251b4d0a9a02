# What applying and pruning templated objects takes, since a Template can hold any kind.
# With --template-identity, Stallage needs none of this: only the right to impersonate that user.
- apiGroups: ["*"]
  resources: ["*"]
  verbs: [create, update, patch, delete]
# A Template can hold any role, and bind any.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, clusterroles]
  verbs: [bind, escalate]
