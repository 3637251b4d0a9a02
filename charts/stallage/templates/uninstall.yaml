{{- if .Values.uninstallHook.enabled }}
# Left behind, the APIService would keep every namespace from being deleted, and the webhooks would refuse writes.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "stallage.metadata" (list . "-uninstall") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    spec:
      {{- include "stallage.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
      - {{- include "stallage.container" . | nindent 8 }}
        args: [uninstall, --namespace={{ .Release.Namespace }}]
{{- end }}
