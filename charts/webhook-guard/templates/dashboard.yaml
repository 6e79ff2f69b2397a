{{- if .Values.dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "webhook-guard.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.dashboard.labels) | nindent 2 }}
data:
  webhook-guard.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
