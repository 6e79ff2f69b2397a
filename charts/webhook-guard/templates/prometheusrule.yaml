{{- if .Values.prometheusRule.enabled -}}
{{- $options := .Values.prometheusRule -}}
{{- $file := .Files.Get "files/alerts.yaml" | fromYaml -}}
{{- $disabled := $options.disabled | default list -}}
{{- $byAlert := $options.labelsByAlert | default dict -}}
{{- $unknown := concat $disabled (keys $byAlert | sortAlpha) -}}
{{- range $group := $file.groups -}}
  {{- $kept := list -}}
  {{- range $rule := $group.rules -}}
    {{- if $rule.alert -}}
      {{- with $options.runbookUrl -}}
        {{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) -}}
      {{- end -}}
      {{- $_ := set $rule "labels" (merge (dict) (get $byAlert $rule.alert | default dict) ($options.alertLabels | default dict) $rule.labels) -}}
      {{- $unknown = without $unknown $rule.alert -}}
    {{- end -}}
    {{- if not (has $rule.alert $disabled) -}}
      {{- $kept = append $kept $rule -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $group "rules" $kept -}}
{{- end -}}
{{- with $unknown -}}
  {{- fail (printf "prometheusRule names no such alert: %s; files/alerts.yaml lists them, and CHANGELOG.md those that were merged" (join ", " .)) -}}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "webhook-guard.metadata" (dict "root" . "labels" $options.labels) | nindent 2 }}
spec:
  {{- toYaml $file | nindent 2 }}
{{- end }}
