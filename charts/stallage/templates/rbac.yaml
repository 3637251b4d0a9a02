{{- $name := include "stallage.fullname" . }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" (include "stallage.serviceAccount" .) "namespace" .Release.Namespace) }}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "stallage.serviceAccount" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "stallage.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}
{{- if not .Values.serviceAccount.clusterRole }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "stallage.labels" . | nindent 4 }}
rules:
{{ .Files.Get "files/rules.yaml" }}
{{- with .Values.templates.identity }}
{{- $account := hasPrefix "system:serviceaccount:" . }}
- apiGroups: [""]
  resources: [{{ $account | ternary "serviceaccounts" "users" }}]
  resourceNames: [{{ $account | ternary (splitList ":" . | last) . | quote }}]
  verbs: [impersonate]
{{- else }}
{{ .Files.Get "files/template-rules.yaml" }}
{{- end }}
{{- end }}
---
# The role's name is in the binding's, since a binding cannot be pointed at another role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ list $name .Values.serviceAccount.clusterRole | compact | join ":" }}
  labels:
    {{- include "stallage.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Values.serviceAccount.clusterRole | default $name | quote }}}
subjects: {{ toJson $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "stallage.metadata" (list . "") | nindent 2 }}
rules:
{{ .Files.Get "files/namespace-rules.yaml" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "stallage.metadata" (list . "") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ toJson $subjects }}
