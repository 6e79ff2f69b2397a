{{/* Stops the render on values that contradict each other. */}}
{{- define "webhook-guard.check" -}}
{{- $values := .Values -}}
{{- if not (or $values.protect $values.routes $values.releasing (include "webhook-guard.scope" . | fromJson).discovers) -}}
  {{- fail "there is nothing to guard: leave discovery on, or --set protect[0].name=NAME, with a name from `kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations`" -}}
{{- end -}}
{{- if and $values.routes (not $values.tls.secretName) -}}
  {{- fail "routes need a certificate that your clientConfig trusts: set tls.secretName" -}}
{{- end -}}
{{- if and $values.tls.clientNames (not $values.tls.clientCa) -}}
  {{- fail "tls.clientNames mean nothing without a CA: set tls.clientCa too" -}}
{{- end -}}
{{- if eq (int $values.ports.webhook) (int $values.ports.admin) -}}
  {{- fail "ports.webhook and ports.admin are the same: give each its own" -}}
{{- end -}}
{{- range $key := list "protect" "routes" -}}
  {{- $seen := list -}}
  {{- range get $values $key | default list -}}
    {{- if has .name $seen -}}
      {{- fail (printf "%s lists %s twice: name it once" $key .name) -}}
    {{- end -}}
    {{- $seen = append $seen .name -}}
    {{- include "webhook-guard.checkDuration" (list (printf "the maxWait of %s" .name) .maxWait "10ms" "30s") -}}
    {{- include "webhook-guard.checkDuration" (list (printf "the probe.interval of %s" .name) (.probe | default dict).interval "10ms" "24h") -}}
  {{- end -}}
{{- end -}}
{{- if and (eq $values.placement "controlPlane") $values.affinity (not $values.affinity.nodeAffinity) (not $values.nodeSelector) -}}
  {{- fail "affinity replaces the control plane's selector: give it a nodeAffinity" -}}
{{- end -}}
{{- if and (eq $values.placement "controlPlane") (not $values.hostNetwork) -}}
  {{- fail "placement controlPlane is reached on its node's loopback, so it needs hostNetwork: use placement service" -}}
{{- end -}}
{{- if not (or $values.serviceAccount.name $values.serviceAccount.create) -}}
  {{- fail "with serviceAccount.create off, name the account that exists: set serviceAccount.name" -}}
{{- end -}}
{{- include "webhook-guard.checkDuration" (list "disengageAfter" $values.disengageAfter "1s" "24h") -}}
{{- include "webhook-guard.checkDuration" (list "record.retention" ($values.record | default dict).retention "1m" "87600h") -}}
{{- include "webhook-guard.checkDuration" (list "denialLoops.window" ($values.denialLoops | default dict).window "1s" "24h") -}}
{{- if $values.doctor.enabled -}}
  {{- include "webhook-guard.checkDuration" (list "doctor.interval" $values.doctor.interval "100ms" "24h") -}}
{{- end -}}
{{- $prefixes := list -}}
{{- range $values.routes -}}
  {{- $prefix := .prefix | default "" | trimSuffix "/" -}}
  {{- if has $prefix $prefixes -}}
    {{- fail (printf "the route %s has another's prefix: give each its own" .name) -}}
  {{- end -}}
  {{- $prefixes = append $prefixes $prefix -}}
  {{- if eq (empty .backend.ca) (empty .backend.caSecret) -}}
    {{- fail (printf "the route %s must say whom to trust: set either backend.ca or backend.caSecret" .name) -}}
  {{- end -}}
{{- end -}}
{{- if and (include "webhook-guard.scope" . | fromJson).writes (semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version) -}}
  {{- fail "protection needs the matchConditions of Kubernetes 1.30 or later: upgrade, or use routes, discover.mode=observe or a name with mode=observe" -}}
{{- end -}}
{{- end -}}

{{/* Takes a name, a duration that may be unset, and the guard's own bounds for it. */}}
{{- define "webhook-guard.checkDuration" -}}
{{- if index . 1 -}}
  {{- $milliseconds := list -}}
  {{- range rest . -}}
    {{- $milliseconds = append $milliseconds (toDate "2006" "2000" | mustDateModify (nospace .)).UnixMilli -}}
  {{- end -}}
  {{- if or (lt (first $milliseconds) (index $milliseconds 1)) (gt (first $milliseconds) (last $milliseconds)) -}}
    {{- fail (printf "%s is %s, which is out of range: choose from %s to %s" (first .) (index . 1) (index . 2) (last .)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
