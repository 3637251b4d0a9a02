{{- define "stallage.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* Short enough to take a suffix. */}}
{{- define "stallage.fullname" -}}
{{- $name := include "stallage.name" . }}
{{- $default := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $default | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "stallage.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "stallage.fullname" .) }}
{{- end }}

{{- define "stallage.selector" -}}
app.kubernetes.io/name: {{ include "stallage.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "stallage.labels" -}}
{{ include "stallage.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes (list $ SUFFIX). */}}
{{- define "stallage.metadata" -}}
{{- $ := first . -}}
name: {{ include "stallage.fullname" $ }}{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "stallage.labels" $ | nindent 2 }}
{{- end }}

{{/* The folder of a SQLite trail, or nothing. */}}
{{- define "stallage.auditFolder" -}}
{{- $store := (.Values.audit).store | default "" }}
{{- if hasPrefix "sqlite:" $store }}{{ trimPrefix "sqlite:" $store | dir }}{{ end }}
{{- end }}

{{/* What the server's and the hook's pods share. Both meet the restricted Pod Security level. */}}
{{- define "stallage.pod" -}}
serviceAccountName: {{ include "stallage.serviceAccount" . }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- if include "stallage.auditFolder" . }}
  fsGroup: 65532
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- with pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "stallage.container" -}}
name: stallage
image: {{ .Values.image | default (printf "localhost/stallage:%s" .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
resources: {{ (.Values.kiosk).resources | default .Values.resources | toJson }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
