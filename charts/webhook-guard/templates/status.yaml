{{- /*
The guard would make this by itself. Helm makes it so that `helm uninstall` removes it. The record is
not here, since Helm would then own it, and `--force-replace` would empty it.
*/ -}}
{{- if and (include "webhook-guard.scope" . | fromJson).records (include "webhook-guard.isLive" .) -}}
{{- $live := lookup "v1" "ConfigMap" .Release.Namespace (print (include "webhook-guard.name" .) "-status") }}
{{- if or (empty $live) (eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live) .Release.Name) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "webhook-guard.metadata" (dict "root" . "suffix" "-status") | nindent 2 }}
{{- end }}
{{- end }}
