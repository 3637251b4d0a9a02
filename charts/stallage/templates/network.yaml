apiVersion: v1
kind: Service
metadata:
  {{- include "stallage.metadata" (list . "") | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  ports:
  - {name: https, port: {{ .Values.service.port }}, targetPort: https}
  selector:
    {{- include "stallage.selector" . | nindent 4 }}
{{- if .Values.networkPolicy.enabled }}
---
# Egress stays open: kube-apiserver's address differs by cluster, and Templates name chart repositories.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stallage.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stallage.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
  - ports: [{port: https}]
    from: {{ toJson .Values.networkPolicy.apiServerFrom }}
  - ports: [{port: metrics}]
    from: {{ toJson .Values.networkPolicy.metricsFrom }}
{{- end }}
