{{- if .Values.prometheusRule.enabled -}}
{{- $options := .Values.prometheusRule -}}
{{- $file := .Files.Get "files/alerts.yaml" | fromYaml -}}
{{- $unknown := $options.disabled | default list -}}
{{- range $group := $file.groups -}}
  {{- $kept := list -}}
  {{- range $rule := $group.rules -}}
    {{- with $options.runbookUrl -}}
      {{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) -}}
    {{- end -}}
    {{- if has $rule.alert $unknown -}}
      {{- $unknown = without $unknown $rule.alert -}}
    {{- else -}}
      {{- $kept = append $kept $rule -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $group "rules" $kept -}}
{{- end -}}
{{- with $unknown -}}
  {{- fail (printf "prometheusRule.disabled names no such alert: %s; files/alerts.yaml lists them" (join ", " .)) -}}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "webhook-guard.metadata" (dict "root" . "labels" $options.labels) | nindent 2 }}
spec:
  {{- toYaml $file | nindent 2 }}
{{- end }}
