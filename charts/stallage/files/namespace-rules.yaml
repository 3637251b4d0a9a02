# The rules of Stallage's Role in its own namespace: ledgers, its CA, its Service and its Leases.
- apiGroups: [""]
  resources: [configmaps, secrets, services]
  verbs: [create, update, patch, delete]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create, update, patch, delete]
