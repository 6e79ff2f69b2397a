{{- if and (eq .Values.placement "service") .Values.podDisruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "webhook-guard.metadata" (dict "root" .) | nindent 2 }}
spec:
  # Unlike minAvailable, this never holds up the drain of a lone replica's node.
  maxUnavailable: 1
  {{- if semverCompare ">=1.27.0-0" .Capabilities.KubeVersion.Version }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
  selector:
    matchLabels:
      {{- include "webhook-guard.selector" . | nindent 6 }}
{{- end }}
