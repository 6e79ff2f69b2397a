{{- if (include "webhook-guard.scope" . | fromJson).writes -}}
{{- $name := include "webhook-guard.name" . -}}
{{- /* The rights to delete the canary and the CA exist only while the hook runs. */ -}}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "webhook-guard.metadata" (dict "root" . "suffix" "-release") | nindent 2 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
{{- include "webhook-guard.grant" (dict "root" . "suffix" "-release" "account" "-release" "annotations" $hook "isClusterScoped" true "rules" (include "webhook-guard.releaseClusterRules" .)) }}
{{- include "webhook-guard.grant" (dict "root" . "suffix" "-release" "account" "-release" "annotations" $hook "rules" (include "webhook-guard.releaseOwnRules" .)) }}
---
# Not a Job: that ends only after an update of its pod, which a dead webhook refuses once it is released.
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-release
  namespace: {{ quote .Release.Namespace }}
  # Not the guard's labels, which would put this pod behind the Service.
  labels:
    {{- merge (dict "app.kubernetes.io/name" "webhook-guard-release") (include "webhook-guard.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "helm.sh/hook-weight" "1") $hook .Values.podAnnotations | toYaml | nindent 4 }}
spec:
  serviceAccountName: {{ $name }}-release
  restartPolicy: OnFailure
  activeDeadlineSeconds: 240
  dnsPolicy: Default
  {{- include "webhook-guard.placement" . | nindent 2 }}
  {{- if .Values.affinity }}
  affinity:
    {{- pick .Values.affinity "nodeAffinity" | toYaml | nindent 4 }}
  {{- else if eq .Values.placement "controlPlane" }}
  affinity:
    {{- include "webhook-guard.besideApiserver" . | nindent 4 }}
  {{- end }}
  containers:
    - name: release
      args: [release, --all, --guard, {{ quote $name }}]
      {{- include "webhook-guard.container" . | nindent 6 }}
{{- end }}
