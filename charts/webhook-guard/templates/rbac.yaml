{{- $scope := include "webhook-guard.scope" . | fromJson -}}
{{- $account := include "webhook-guard.account" . -}}
{{- $options := .Values.serviceAccount -}}
{{- if $options.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "webhook-guard.metadata" (dict "root" . "name" $account "annotations" $options.annotations) | nindent 2 }}
{{- end }}
{{- if .Values.rbac.create }}
{{- with include "webhook-guard.clusterRules" . }}
{{- include "webhook-guard.grant" (dict "root" $ "account" $account "isClusterScoped" true "rules" .) }}
{{- end }}
{{- if or $scope.writes $scope.records }}
{{- include "webhook-guard.grant" (dict "root" . "account" $account "rules" (include "webhook-guard.ownRules" .)) }}
{{- end }}
{{- /* Platforms that forbid hostNetwork may forbid writes in kube-system too, and the ClusterRole covers this. */}}
{{- if and $scope.watches (or (not $scope.writes) .Values.hostNetwork) }}
{{- include "webhook-guard.grant" (dict "root" . "account" $account "suffix" "-events" "namespace" "kube-system" "rules" (include "webhook-guard.eventRules" .)) }}
{{- end }}
{{- if .Values.doctor.enabled }}
{{- $rules := .Files.Get "files/doctor-rules.yaml" }}
{{- if $scope.witnesses }}
{{- $rules = print $rules "- apiGroups: [admissionregistration.k8s.io]\n  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings, mutatingadmissionpolicies, mutatingadmissionpolicybindings]\n  verbs: [list]\n" }}
{{- end }}
{{- include "webhook-guard.grant" (dict "root" . "account" $account "suffix" "-doctor" "isClusterScoped" true "rules" $rules) }}
{{- end }}
{{- end }}
