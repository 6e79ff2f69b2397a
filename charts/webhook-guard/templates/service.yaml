{{- if eq .Values.placement "service" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "webhook-guard.metadata" (dict "root" .) | nindent 2 }}
spec:
  # A pod counts as not ready once its kubelet stops reporting, though the guard still serves.
  # Off the host's network each new pod has a new address, which would refuse calls until it is ready.
  publishNotReadyAddresses: {{ .Values.hostNetwork }}
  selector:
    {{- include "webhook-guard.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: {{ .Values.ports.webhook }}}
---
{{ end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "webhook-guard.metadata" (dict "root" . "suffix" "-metrics" "labels" (dict "app.kubernetes.io/component" "metrics")) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "webhook-guard.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.ports.admin }}, targetPort: {{ .Values.ports.admin }}}
