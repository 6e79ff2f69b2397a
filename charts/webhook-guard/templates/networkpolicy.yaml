{{- $options := .Values.networkPolicy -}}
{{- if $options.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "webhook-guard.metadata" (dict "root" .) | nindent 2 }}
spec:
  # By the release, so that the uninstall hook can reach the apiserver too.
  podSelector:
    matchLabels:
      app.kubernetes.io/instance: {{ quote .Release.Name }}
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [{{ .Chart.Name }}, webhook-guard-release]}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- range $port, $peers := dict "webhook" $options.webhookFrom "admin" $options.metricsFrom }}
    - ports: [{protocol: TCP, port: {{ get $.Values.ports $port }}}]
      {{- with $peers }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
  egress:
    - {}
{{- end }}
