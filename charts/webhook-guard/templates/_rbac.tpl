{{/*
A role and its binding. Takes `root`, `rules` as YAML, and the `account`'s name; optionally the
role's `suffix`, `namespace`, `isClusterScoped` and `annotations`.
*/}}
{{- define "webhook-guard.grant" -}}
{{- $kind := .isClusterScoped | default false | ternary "ClusterRole" "Role" -}}
{{- $metadata := include "webhook-guard.metadata" . | fromYaml }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- trim .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote .account }}, namespace: {{ quote .root.Release.Namespace }}}
{{- end -}}

{{- define "webhook-guard.bothKinds" -}}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
{{- end -}}

{{- define "webhook-guard.holdPolicies" -}}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingadmissionpolicies, mutatingadmissionpolicybindings]
  resourceNames: [{{ include "webhook-guard.name" . }}-hold-mutating, {{ include "webhook-guard.name" . }}-hold-validating]
{{- end -}}

{{/* An empty resourceNames would mean every name, so no rule is rendered with one. */}}
{{- define "webhook-guard.clusterRules" -}}
{{- $scope := include "webhook-guard.scope" . | fromJson -}}
{{- if or $scope.watches .Values.tls.webhookConfigs }}
{{ include "webhook-guard.bothKinds" . }}
  {{- if not $scope.watches }}
  resourceNames: {{ toJson .Values.tls.webhookConfigs }}
  {{- end }}
  verbs: [list, watch]
{{- end }}
{{- if $scope.isBroad }}
{{ include "webhook-guard.bothKinds" . }}
  verbs: [create, patch, delete]
{{- else if $scope.names }}
{{ include "webhook-guard.bothKinds" . }}
  resourceNames: {{ toJson $scope.names }}
  verbs: [patch]
{{ include "webhook-guard.bothKinds" . }}
  resourceNames: {{ toJson $scope.twins }}
  verbs: [create, patch, delete]
{{- end }}
{{- if $scope.writes }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [0--{{ include "webhook-guard.name" . }}-canary]
  verbs: [create, patch]
- apiGroups: [webhook-guard]
  resources: [installations]
  resourceNames: [{{ include "webhook-guard.name" . }}]
  verbs: [get]
{{- end }}
{{- if $scope.watches }}
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
{{- end }}
{{- if $scope.writes }}
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterrolebindings]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [list, watch]
{{ include "webhook-guard.eventRules" . }}
{{- end }}
{{- if and $scope.witnesses $scope.writes }}
{{ include "webhook-guard.bothKinds" . }}
  resourceNames: [0--{{ include "webhook-guard.name" . }}-witness]
  verbs: [create, patch]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, mutatingadmissionpolicies]
  verbs: [list, watch]
{{ include "webhook-guard.holdPolicies" . }}
  verbs: [create, patch, delete]
{{- /* The apiserver asks this of whoever makes the twins a policy's parameters. */}}
{{ include "webhook-guard.bothKinds" . }}
  verbs: [get]
{{- end }}
{{- if and $scope.witnesses $scope.watches }}
- apiGroups: [""]
  resources: [events]
  verbs: [list, watch]
- nonResourceURLs: [/metrics]
  verbs: [get]
{{- end }}
{{- if and $scope.discovers $scope.writes }}
{{- /* Read only where webhooks gate each other, to see whether an administrator vouches for their accounts. */}}
- apiGroups: [apps]
  resources: [daemonsets, deployments, statefulsets]
  verbs: [list, watch]
{{- end }}
{{- if $scope.discovers }}
- apiGroups: [apiregistration.k8s.io]
  resources: [apiservices]
  verbs: [list, watch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  verbs: [list, watch]
{{- end }}
{{- if and .Values.wakeWorkloads $scope.writes }}
{{ include "webhook-guard.wakeRules" . }}
{{- end }}
{{- end -}}

{{- define "webhook-guard.wakeRules" -}}
- apiGroups: [""]
  resources: [namespaces, pods]
  verbs: [list]
- apiGroups: [apps]
  resources: [daemonsets, replicasets]
  verbs: [list, patch]
{{- end -}}

{{- define "webhook-guard.ownRules" -}}
{{- $scope := include "webhook-guard.scope" . | fromJson -}}
{{- if $scope.writes }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "webhook-guard.name" . }}-ca]
  verbs: [get, create, patch]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "webhook-guard.name" . }}-canary]
  verbs: [create, patch]
{{- end }}
{{- if $scope.records }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "webhook-guard.name" . }}-record, {{ include "webhook-guard.name" . }}-status]
  verbs: [get, create, patch]
{{- end }}
{{- end -}}

{{- define "webhook-guard.eventRules" -}}
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end -}}

{{- define "webhook-guard.releaseClusterRules" -}}
{{- $scope := include "webhook-guard.scope" . | fromJson -}}
{{ include "webhook-guard.bothKinds" . }}
  verbs: [list{{ if $scope.isBroad }}, patch, delete{{ end }}]
{{- if $scope.names }}
{{ include "webhook-guard.bothKinds" . }}
  resourceNames: {{ toJson $scope.names }}
  verbs: [patch]
{{- end }}
{{ include "webhook-guard.bothKinds" . }}
  resourceNames: {{ append $scope.twins (printf "0--%s-canary" (include "webhook-guard.name" .)) | toJson }}
  verbs: [patch, delete]
{{- if $scope.hasWitnesses }}
{{ include "webhook-guard.bothKinds" . }}
  resourceNames: [0--{{ include "webhook-guard.name" . }}-witness]
  verbs: [delete]
{{ include "webhook-guard.holdPolicies" . }}
  verbs: [delete]
{{- end }}
{{- /* `rescue` annotates workloads, whatever wakeWorkloads says. */}}
{{ include "webhook-guard.wakeRules" . }}
{{- end -}}

{{- define "webhook-guard.releaseOwnRules" -}}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "webhook-guard.name" . }}-ca]
  verbs: [get, delete]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "webhook-guard.name" . }}-status]
  verbs: [get, delete]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "webhook-guard.name" . }}-record]
  verbs: [get, patch]
{{- end -}}
