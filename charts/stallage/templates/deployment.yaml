{{- $name := include "stallage.fullname" . }}
{{- $source := .Values.certificates.source }}
{{- $audit := .Values.audit | default dict }}
{{- $auditFolder := include "stallage.auditFolder" . }}
{{- $auditVolume := and $auditFolder (ne $auditFolder "/tmp") }}
{{- $auditClaim := and $auditVolume $audit.persistence.enabled }}
{{- if ne 3 (list .Values.service.targetPort .Values.ports.metrics .Values.ports.health | toStrings | uniq | len) }}
{{- fail "service.targetPort, ports.metrics and ports.health must all differ" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "stallage.metadata" (list . "") | nindent 2 }}
spec:
  replicas: {{ .Values.replicaCount }}
  strategy:
    # On the host's network, or on SQLite's volume, a new pod cannot start beside the old one.
    rollingUpdate: {{ or .Values.hostNetwork (ne $auditFolder "") | ternary "{maxSurge: 0, maxUnavailable: 1}" "{maxSurge: 1, maxUnavailable: 0}" }}
  selector:
    matchLabels:
      {{- include "stallage.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "stallage.labels" . | fromYaml) .Values.podLabels | toJson }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "stallage.pod" . | nindent 6 }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      topologySpreadConstraints:
      {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
      - topologyKey: {{ . }}
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys: [pod-template-hash]
        labelSelector:
          matchLabels:
            {{- include "stallage.selector" $ | nindent 12 }}
      {{- end }}
      containers:
      - {{- include "stallage.container" . | nindent 8 }}
        args:
        - serve
        - --namespace={{ .Release.Namespace }}
        - --service-name={{ $name }}
        - --bind-address=:{{ .Values.service.targetPort }}
        - --metrics-bind-address=:{{ .Values.ports.metrics }}
        - --health-probe-bind-address=:{{ .Values.ports.health }}
        {{- if ne $source "selfManaged" }}
        - --cert-dir=/certificates
        {{- end }}
        {{- if eq $source "certManager" }}
        - --inject-ca-from={{ .Release.Namespace }}/{{ $name }}
        {{- end }}
        {{- with .Values.accountMemory }}
        - --account-memory={{ . }}
        {{- end }}
        {{- with .Values.isolation }}
        - --isolation={{ . }}
        {{- end }}
        {{- if kindIs "slice" .Values.reservedSpaceNames }}
        - {{ join "," .Values.reservedSpaceNames | printf "--reserved-space-names=%s" | quote }}
        {{- end }}
        {{- with .Values.templates.identity }}
        - {{ printf "--template-identity=%s" . | quote }}
        {{- end }}
        {{- if ne .Values.secrets.mode "auto" }}
        - --secrets={{ .Values.secrets.mode }}
        {{- end }}
        {{- if $audit.store }}
        {{- $ca := printf "%ssslrootcert=/audit-ca/ca.crt" (contains "?" $audit.store | ternary "&" "?") }}
        - {{ printf "--audit-store=%s%s" $audit.store (or $auditFolder (not $audit.caSecret.name) | empty | ternary $ca "") | quote }}
        - --audit-max-age={{ $audit.maxAge }}
        - --audit-max-size={{ $audit.maxSize | default (and $auditFolder (not $auditClaim) | empty | ternary "5Gi" "256Mi") }}
        {{- end }}
        {{- range .Values.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        {{- range $key, $value := merge (dict) .Values.env (dict "STALLAGE_SHUTDOWN_DELAY" "5") }}
        - {name: {{ quote $key }}, value: {{ quote $value }}}
        {{- end }}
        {{- if ($audit.passwordSecret).name }}
        - {name: PGPASSWORD, valueFrom: {secretKeyRef: {{ toJson $audit.passwordSecret }}}}
        {{- end }}
        ports:
        - {name: https, containerPort: {{ .Values.service.targetPort }}}
        - {name: metrics, containerPort: {{ .Values.ports.metrics }}}
        - {name: health, containerPort: {{ .Values.ports.health }}}
        {{- if .Values.readinessProbe.enabled }}
        readinessProbe:
          httpGet: {path: /readyz, port: health}
          periodSeconds: 2
          timeoutSeconds: 3
        {{- end }}
        {{- if .Values.livenessProbe.enabled }}
        livenessProbe:
          httpGet: {path: /healthz, port: health}
          timeoutSeconds: 5
        {{- end }}
        volumeMounts:
        - {name: scratch, mountPath: /tmp}
        {{- if ne $source "selfManaged" }}
        - {name: certificates, mountPath: /certificates, readOnly: true}
        {{- end }}
        {{- if $auditVolume }}
        - {name: audit, mountPath: {{ quote $auditFolder }}}
        {{- end }}
        {{- if ($audit.caSecret).name }}
        - {name: audit-ca, mountPath: /audit-ca, readOnly: true}
        {{- end }}
      volumes:
      - name: scratch
        emptyDir: {sizeLimit: 1Gi}
      {{- if ne $source "selfManaged" }}
      - name: certificates
        secret: {secretName: {{ .Values.certificates.secretName | default (printf "%s-tls" $name) | quote }}}
      {{- end }}
      {{- if $auditClaim }}
      - name: audit
        persistentVolumeClaim: {claimName: {{ $audit.persistence.existingClaim | default (printf "%s-audit" $name) | quote }}}
      {{- else if $auditVolume }}
      - name: audit
        emptyDir: {}
      {{- end }}
      {{- if ($audit.caSecret).name }}
      - name: audit-ca
        secret:
          secretName: {{ quote $audit.caSecret.name }}
          items: [{key: {{ quote $audit.caSecret.key }}, path: ca.crt}]
      {{- end }}
{{- if and .Values.podDisruptionBudget.enabled (gt (int .Values.replicaCount) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "stallage.metadata" (list . "") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "stallage.selector" . | nindent 6 }}
{{- end }}
