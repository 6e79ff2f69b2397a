{{/*
The guard's files, as JSON: `data` for its ConfigMap, the names of the `secrets` that the config refers
to, and what it reads only `atStart`. One pass makes all, so that every path in the config has a mount.
*/}}
{{- define "webhook-guard.files" -}}
{{- $values := .Values -}}
{{- $scope := include "webhook-guard.scope" . | fromJson -}}
{{- $isBeside := eq $values.placement "controlPlane" -}}
{{- $any := eq $values.bindAddress "::" | ternary "[::]" "0.0.0.0" -}}
{{- $mount := "/var/run/webhook-guard/secrets" -}}
{{- $data := dict -}}
{{- $secrets := list -}}
{{- $config := dict
      "listen" (printf "%s:%d" ($isBeside | ternary "127.0.0.1" $any) (int $values.ports.webhook))
      "admin" (printf "%s:%d" $any (int $values.ports.admin))
      "reusePort" true
      "drainDelay" (printf "%ds" (int $values.drainSeconds)) -}}
{{- range $key := list "critical" "overrides" "limits" "denialLoops" "rechecks" -}}
  {{- with get $values $key -}}
    {{- $_ := set $config $key . -}}
  {{- end -}}
{{- end -}}
{{- if $values.doctor.enabled -}}
  {{- $_ := set $config "doctor" (pick $values.doctor "interval") -}}
{{- end -}}

{{- $tls := dict -}}
{{- range $key := list "names" "webhookConfigs" "clientNames" -}}
  {{- with get $values.tls $key -}}
    {{- $_ := set $tls $key . -}}
  {{- end -}}
{{- end -}}
{{- with $values.tls.secretName -}}
  {{- $secrets = append $secrets . -}}
  {{- $_ := set $tls "cert" (printf "%s/%s/tls.crt" $mount .) -}}
  {{- $_ := set $tls "key" (printf "%s/%s/tls.key" $mount .) -}}
  {{- if $scope.writes -}}
    {{- $_ := set $tls "caBundle" (printf "%s/%s/ca.crt" $mount .) -}}
  {{- end -}}
{{- end -}}
{{- range $key := list "caBundle" "clientCa" -}}
  {{- with get $values.tls $key -}}
    {{- $_ := set $data (printf "%s.crt" $key) . -}}
    {{- $_ := set $tls $key (printf "%s.crt" $key) -}}
  {{- end -}}
{{- end -}}
{{- with $tls -}}
  {{- $_ := set $config "tls" . -}}
{{- end -}}

{{- $routes := list -}}
{{- $protect := list -}}
{{- $clients := list -}}
{{- range $route := deepCopy ($values.routes | default list) -}}
  {{- $backend := $route.backend -}}
  {{- with $backend.caSecret -}}
    {{- $secrets = append $secrets .name -}}
    {{- $_ := set $backend "ca" (printf "%s/%s/%s" $mount .name (.key | default "ca.crt")) -}}
  {{- else -}}
    {{- $file := printf "route-%s.crt" $route.name -}}
    {{- $_ := set $data $file $backend.ca -}}
    {{- $_ := set $backend "ca" $file -}}
  {{- end -}}
  {{- $_ := unset $backend "caSecret" -}}
  {{- if not $backend.serverName -}}
    {{- $_ := unset $backend "serverName" -}}
  {{- end -}}
  {{- $routes = append $routes $route -}}
  {{- $clients = append $clients $backend -}}
{{- end -}}
{{- range deepCopy ($values.protect | default list) -}}
  {{- $protect = append $protect . -}}
  {{- $clients = append $clients . -}}
{{- end -}}
{{- range $client := $clients -}}
  {{- with $client.clientSecretName -}}
    {{- $secrets = append $secrets . -}}
    {{- $_ := set $client "clientCert" (printf "%s/%s/tls.crt" $mount .) -}}
    {{- $_ := set $client "clientKey" (printf "%s/%s/tls.key" $mount .) -}}
  {{- end -}}
  {{- $_ := unset $client "clientSecretName" -}}
{{- end -}}
{{- with $routes -}}
  {{- $_ := set $config "routes" . -}}
{{- end -}}

{{- if $scope.watches -}}
  {{- $name := include "webhook-guard.name" . -}}
  {{- $cluster := dict "name" $name "namespace" .Release.Namespace "ownNamespace" $values.ownNamespace "protect" $protect -}}
  {{- if $scope.writes -}}
    {{- $_ := set $cluster "advertise" ($isBeside | ternary (dict "url" (printf "https://%s" $config.listen)) (dict "service" $name)) -}}
  {{- end -}}
  {{- with $scope.discovers -}}
    {{- $_ := set $cluster "discover" (dict "mode" . "exclude" (dig "exclude" list ($values.discover | default dict))) -}}
  {{- end -}}
  {{- if not $values.lifeline -}}
    {{- $_ := set $cluster "lifeline" false -}}
  {{- end -}}
  {{- range $key := list "disengageAfter" "wakeWorkloads" "record" -}}
    {{- with get $values $key -}}
      {{- $_ := set $cluster $key . -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $config "cluster" $cluster -}}
{{- end -}}
{{- $_ := set $data "config.yaml" (printf "%s\n" (toYaml $config)) -}}
{{- $atStart := pick $config "listen" "admin" "reusePort" "drainDelay" "limits" "denialLoops" "rechecks" -}}
{{- $_ := set $atStart "cluster" (pick ($config.cluster | default dict) "name" "namespace") -}}
{{- dict "data" $data "atStart" $atStart "secrets" ($secrets | uniq | sortAlpha) | toJson -}}
{{- end -}}
