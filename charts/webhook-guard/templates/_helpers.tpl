{{/* Short enough for the suffixes that other objects add. */}}
{{- define "webhook-guard.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- .Values.fullnameOverride | default ($name | replace "." "-" | trunc 53 | trimSuffix "-") -}}
{{- end -}}

{{- define "webhook-guard.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "webhook-guard.account" -}}
{{- .Values.serviceAccount.name | default (include "webhook-guard.name" .) -}}
{{- end -}}

{{- define "webhook-guard.ownLabels" -}}
{{ include "webhook-guard.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 | quote }}
{{- end -}}

{{/* The labels and annotations of any object. Takes `root`, and optionally its own `labels` and `annotations`. */}}
{{- define "webhook-guard.tags" -}}
{{- $values := .root.Values -}}
labels:
  {{- merge (include "webhook-guard.ownLabels" .root | fromYaml) (.labels | default dict) ($values.commonLabels | default dict) | toYaml | nindent 2 }}
{{- with merge (dict) (.annotations | default dict) ($values.commonAnnotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* Takes what `tags` does, and optionally `name` or `suffix`, `namespace` and `isClusterScoped`. */}}
{{- define "webhook-guard.metadata" -}}
name: {{ .name | default (print (include "webhook-guard.name" .root) (.suffix | default "")) | quote }}
{{- if not .isClusterScoped }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
{{- end }}
{{ include "webhook-guard.tags" . }}
{{- end -}}

{{/* "true" where Helm talks to a cluster, and so not under `helm template`. */}}
{{- define "webhook-guard.isLive" -}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}true{{ end -}}
{{- end -}}

{{/*
What the guard may do, as JSON: the `names` of configurations, or `isBroad` for all; whether it
`writes` at all; the mode in which it `discovers`, if it does; whether it has `witnesses`; and whether it `records`.
A twin outlives its place in `protect` until the guard has released it, so live twins count too.
*/}}
{{- define "webhook-guard.scope" -}}
{{- $guard := include "webhook-guard.name" . -}}
{{- $names := .Values.releasing | default list -}}
{{- $discover := .Values.discover | default dict -}}
{{- $isBare := not (or .Values.protect .Values.routes .Values.releasing) -}}
{{- $discovers := dig "enabled" (or $isBare (not (empty $discover))) $discover | ternary ($discover.mode | default "standby") "" -}}
{{- $isBroad := has $discovers (list "standby" "split") -}}
{{- $witnesses := not (empty $discovers) -}}
{{- range .Values.protect -}}
  {{- $mode := .mode | default "standby" -}}
  {{- $witnesses = or $witnesses (eq $mode "standby") (hasSuffix "*" .name) -}}
  {{- if eq $mode "observe" -}}
  {{- else if hasSuffix "*" .name -}}
    {{- $isBroad = true -}}
  {{- else -}}
    {{- $names = append $names .name -}}
  {{- end -}}
{{- end -}}
{{- if kindIs "bool" .Values.witness -}}
  {{- $witnesses = .Values.witness -}}
{{- end -}}
{{- $hasCanary := false -}}
{{- $hasWitnesses := $witnesses -}}
{{- if .Release.IsUpgrade -}}
  {{- range $kind := list "MutatingWebhookConfiguration" "ValidatingWebhookConfiguration" -}}
    {{- range (lookup "admissionregistration.k8s.io/v1" $kind "" "").items -}}
      {{- $record := dig "annotations" "webhook-guard/twin" "{}" .metadata | fromJson -}}
      {{- if eq (toString $record.guard) $guard -}}
        {{- $names = append $names (trimSuffix "--guard" .metadata.name) -}}
      {{- end -}}
      {{- $hasWitnesses = or $hasWitnesses (eq .metadata.name (printf "0--%s-witness" $guard)) -}}
      {{- $hasCanary = or $hasCanary (eq .metadata.name (printf "0--%s-canary" $guard)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $names = $names | uniq | sortAlpha -}}
{{- $twins := list -}}
{{- range $names -}}
  {{- $twins = append $twins (printf "%s--guard" .) -}}
{{- end -}}
{{- $writes := or $hasCanary $isBroad (not (empty $names)) -}}
{{- $watches := or $writes (not (empty $discovers)) (not (empty .Values.protect)) -}}
{{- $records := and $watches (dig "enabled" true (.Values.record | default dict)) -}}
{{- dict "records" $records "names" $names "twins" $twins "writes" $writes "isBroad" $isBroad "discovers" $discovers "witnesses" $witnesses "hasWitnesses" $hasWitnesses "watches" $watches | toJson -}}
{{- end -}}
