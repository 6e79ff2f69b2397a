{{/* What lets a pod start on a node that has no CNI. The guard and the uninstall hook share it. */}}
{{- define "webhook-guard.placement" -}}
{{- $isBeside := eq .Values.placement "controlPlane" -}}
hostNetwork: {{ .Values.hostNetwork }}
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | default ($isBeside | ternary "system-node-critical" "system-cluster-critical") | quote }}
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toYaml | nindent 2 }}
tolerations:
  {{- if not .Values.defaultTolerations }}
  {{- else if $isBeside }}
  - operator: Exists
  {{- else }}
  {{- /* Not every taint: a replica must leave a node that is drained or gone. */}}
  {{- if .Values.hostNetwork }}
  - {key: node.kubernetes.io/not-ready, operator: Exists}
  - {key: node.kubernetes.io/network-unavailable, operator: Exists}
  - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
  - {key: node.cluster.x-k8s.io/uninitialized, operator: Exists}
  - {key: node.cilium.io/agent-not-ready, operator: Exists}
  {{- end }}
  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}
  {{- end }}
  {{- with .Values.tolerations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "webhook-guard.besideApiserver" -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      - matchExpressions:
          - {key: node-role.kubernetes.io/control-plane, operator: Exists}
{{- end -}}

{{/*
Replicas of one revision keep apart, and a new one joins an old one on its node. The Service keeps
not-ready addresses, so an address that came or went in a rollout would refuse calls for a moment.
*/}}
{{- define "webhook-guard.spread" -}}
{{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (include "webhook-guard.selector" . | fromYaml)) -}}
{{- if semverCompare ">=1.31.0-0" .Capabilities.KubeVersion.Version }}
podAffinity:
  preferredDuringSchedulingIgnoredDuringExecution:
    - weight: 30
      podAffinityTerm:
        {{- toYaml $term | nindent 8 }}
{{- $_ := set $term "matchLabelKeys" (list "pod-template-hash") }}
{{- end }}
podAntiAffinity:
  preferredDuringSchedulingIgnoredDuringExecution:
    - weight: 100
      podAffinityTerm:
        {{- toYaml $term | nindent 8 }}
{{- end -}}

{{/* Ends with `env`, so that a caller can add to it. */}}
{{- define "webhook-guard.container" -}}
{{- $image := .Values.image -}}
{{- /* A values file reads 20261225 as a float, which would print with an exponent. */ -}}
{{- $tag := kindIs "float64" $image.tag | ternary (int64 $image.tag) $image.tag -}}
image: {{ empty $image.digest | ternary (printf "%s:%s" $image.repository ($tag | default .Chart.AppVersion | toString)) (printf "%s@%s" $image.repository $image.digest) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
env:
  - {name: RUST_LOG, value: {{ .Values.logLevel | quote }}}
  {{- if or .Values.apiServer.host (eq .Values.placement "controlPlane") }}
  - name: KUBERNETES_SERVICE_HOST
    {{- with .Values.apiServer.host }}
    value: {{ quote . }}
    {{- else }}
    {{- /* kubeadm's certificate has the node's address, and not 127.0.0.1. */}}
    valueFrom: {fieldRef: {fieldPath: status.hostIP}}
    {{- end }}
  - {name: KUBERNETES_SERVICE_PORT, value: {{ int .Values.apiServer.port | quote }}}
  {{- end }}
  {{- with .Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}
