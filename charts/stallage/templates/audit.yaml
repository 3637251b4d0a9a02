{{- $audit := .Values.audit | default dict }}
{{- if and $audit.store (not (regexMatch "^(sqlite:.|postgres(ql)?://)" $audit.store)) }}
{{- fail "audit.store must be sqlite:PATH or postgres://USER@HOST/DATABASE" }}
{{- end }}
{{- with include "stallage.auditFolder" . }}
{{- if gt (int $.Values.replicaCount) 1 }}
{{- fail "audit.store names SQLite, which replicas cannot share: set replicaCount to 1, or name a postgres:// store" }}
{{- end }}
{{- if or (not (isAbs .)) (eq . "/") }}
{{- fail "audit.store needs a file in a folder of its own, such as sqlite:/audit/trail.db" }}
{{- end }}
{{- if and (ne . "/tmp") $audit.persistence.enabled (not $audit.persistence.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "stallage.metadata" (list $ "-audit") | nindent 2 }}
  # The trail outlives the release.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ quote $audit.persistence.size }}}
  {{- with $audit.persistence.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
