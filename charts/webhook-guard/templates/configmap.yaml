apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "webhook-guard.metadata" (dict "root" .) | nindent 2 }}
data:
  {{- (include "webhook-guard.files" . | fromJson).data | toYaml | nindent 2 }}
