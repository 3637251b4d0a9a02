{{- if eq .Values.certificates.source "certManager" }}
{{- $name := include "stallage.fullname" . }}
# A long-lived CA signs the serving certificate, so that a renewal changes nothing that kube-apiserver trusts.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "stallage.metadata" (list . "-bootstrap") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "stallage.metadata" (list . "-root") | nindent 2 }}
spec:
  isCA: true
  commonName: {{ $name }}-root
  secretName: {{ $name }}-root
  duration: 87600h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: {{ $name }}-bootstrap}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "stallage.metadata" (list . "") | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-root}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "stallage.metadata" (list . "") | nindent 2 }}
spec:
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  secretName: {{ .Values.certificates.secretName | default (printf "%s-tls" $name) | quote }}
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {name: {{ $name }}}
{{- end }}
