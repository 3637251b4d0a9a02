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
{{- end }}
{{- if $monitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $monitor.namespace | default .Release.Namespace | quote }}
  labels:
    {{- include "stallage.labels" . | nindent 4 }}
    {{- with $monitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  namespaceSelector: {matchNames: [{{ .Release.Namespace | quote }}]}
  selector:
    matchLabels:
      {{- include "stallage.selector" . | nindent 6 }}
  endpoints:
  - {{ merge (dict "port" "metrics") (pick $monitor "interval" "scrapeTimeout") | toJson }}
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
