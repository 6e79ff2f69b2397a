{{- /* Not under `helm template`: whatever applies that output would run the hook as a plain Pod. */ -}}
{{- if and (include "webhook-guard.scope" . | fromJson).writes (include "webhook-guard.isLive" .) .Values.rbac.create -}}
{{- $name := include "webhook-guard.name" . -}}
{{- /* The rights to delete the canary and the CA exist only while the hook runs. */ -}}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "webhook-guard.metadata" (dict "root" . "suffix" "-release" "annotations" $hook) | nindent 2 }}
{{- include "webhook-guard.grant" (dict "root" . "suffix" "-release" "account" (print $name "-release") "annotations" $hook "isClusterScoped" true "rules" (include "webhook-guard.releaseClusterRules" .)) }}
{{- include "webhook-guard.grant" (dict "root" . "suffix" "-release" "account" (print $name "-release") "annotations" $hook "rules" (include "webhook-guard.releaseOwnRules" .)) }}
---
# Not a Job: that ends only after an update of its pod, which a dead webhook refuses once it is released.
apiVersion: v1
kind: Pod
metadata:
  {{- $annotations := merge (dict "helm.sh/hook-weight" "1") $hook .Values.podAnnotations }}
  {{- $metadata := include "webhook-guard.metadata" (dict "root" . "suffix" "-release" "labels" .Values.podLabels "annotations" $annotations) | fromYaml }}
  {{- /* Not the guard's name, which would put this pod behind the Service. */}}
  {{- $_ := set $metadata.labels "app.kubernetes.io/name" "webhook-guard-release" }}
  {{- toYaml $metadata | nindent 2 }}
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
      args: [release, --all, --guard, {{ quote $name }}, --namespace, {{ quote .Release.Namespace }}]
      {{- include "webhook-guard.container" . | nindent 6 }}
      {{- with .Values.extraVolumeMounts }}
      volumeMounts:
        {{- toYaml . | nindent 8 }}
      {{- end }}
  {{- with .Values.extraVolumes }}
  volumes:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
