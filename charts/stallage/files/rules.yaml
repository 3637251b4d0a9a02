# The rules of Stallage's ClusterRole. By default the chart, like the sandbox, adds template-rules.yaml.

# Quotas count any kind, and visibility follows every role and binding.
- apiGroups: ["*"]
  resources: ["*"]
  verbs: [get, list, watch]
# Its own kinds.
- apiGroups: [config.kiosk.sh, stallage.dev]
  resources: ["*"]
  verbs: [create, update, patch, delete]
# Spaces, and access to them.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [create, update, patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings, clusterroles, clusterrolebindings]
  verbs: [create, update, patch, delete]
# An Account can name any ClusterRole, and kiosk-space-admin is an aggregated one.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  verbs: [bind, escalate]
# Withdrawing a subject updates a tenant's binding, which may be to any Role.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles]
  verbs: [bind]
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
# Network isolation.
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [create, update, patch, delete]
# Policies label a volume with the Account that used it.
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [patch]
# Certificates for tenants' webhook servers.
- apiGroups: [""]
  resources: [secrets]
  verbs: [create, patch]
# ExternalSecrets: their status and finalizers, the Secrets they yield, and the tokens that stores sign in with.
- apiGroups: [external-secrets.io]
  resources: [externalsecrets, externalsecrets/status, secretstores, secretstores/status, clustersecretstores/status]
  verbs: [patch]
- apiGroups: [external-secrets.io]
  resources: [externalsecrets/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [secrets]
  verbs: [create, update, delete]
- apiGroups: [""]
  resources: [serviceaccounts/token]
  verbs: [create]
# What it registers at start.
- apiGroups: [apiextensions.k8s.io, apiregistration.k8s.io, admissionregistration.k8s.io, flowcontrol.apiserver.k8s.io]
  resources: ["*"]
  verbs: [create, update, patch, delete]
