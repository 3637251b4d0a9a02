{{- $name := include "stallage.fullname" . }}
{{- $monitor := .Values.metrics.serviceMonitor }}
{{- if or .Values.metrics.enabled $monitor.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "stallage.metadata" (list . "-metrics") | nindent 2 }}
spec:
  clusterIP: None
  # A replica that is not ready is the one worth scraping.
  publishNotReadyAddresses: true
  ports:
  - {name: metrics, port: 8080, targetPort: metrics}
  selector:
    {{- include "stallage.selector" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-metrics
  labels:
    {{- include "stallage.labels" . | nindent 4 }}
rules:
{{ .Files.Get "files/metrics-rules.yaml" }}
{{- end }}
{{- if $monitor.enabled }}
{{- $namespace := $monitor.namespace | default .Release.Namespace }}
---
# Scrapes are plain HTTP, so they show a token that can do nothing but read metrics, and not Prometheus' own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-metrics
  namespace: {{ quote $namespace }}
  labels:
    {{- include "stallage.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $name }}-metrics
  namespace: {{ quote $namespace }}
  labels:
    {{- include "stallage.labels" . | nindent 4 }}
  annotations: {kubernetes.io/service-account.name: {{ $name }}-metrics}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-metrics
  labels:
    {{- include "stallage.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-metrics}
subjects: [{kind: ServiceAccount, name: {{ $name }}-metrics, namespace: {{ quote $namespace }}}]
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "stallage.labels" . | nindent 4 }}
    {{- with $monitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  namespaceSelector: {matchNames: [{{ .Release.Namespace | quote }}]}
  selector:
    matchLabels:
      {{- include "stallage.selector" . | nindent 6 }}
  endpoints:
  {{- $token := dict "credentials" (dict "name" (printf "%s-metrics" $name) "key" "token") }}
  - {{ merge (dict "port" "metrics" "authorization" $token) (pick $monitor "interval" "scrapeTimeout") | toJson }}
{{- end }}
{{- if .Values.metrics.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "stallage.metadata" (list . "") | nindent 2 }}
    {{- with .Values.metrics.alerts.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
  {{- if (.Values.audit).store }}
  {{- .Files.Get "files/audit-alerts.yaml" | nindent 2 }}
  {{- end }}
{{- end }}
