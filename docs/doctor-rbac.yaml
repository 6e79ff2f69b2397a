# What `serve` needs under `doctor`. It is all reading, and none of it is a Secret or a ConfigMap.
# `webhook-guard doctor` can also use reader-rbac.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: webhook-guard-doctor
rules:
  # What the apiserver calls.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [list]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [list]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list]
  # Selectors, and which workloads and nodes are blocked.
  - apiGroups: [""]
    resources: [events, namespaces, nodes, pods]
    verbs: [list]
  # Where each call goes.
  - apiGroups: [""]
    resources: [services]
    verbs: [get]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  # Blocked workloads.
  - apiGroups: [apps]
    resources: [daemonsets, replicasets]
    verbs: [list]
  # Which CNI and platform are installed, and whether webhooks that gate each other would heal.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings]
    verbs: [list]
  # What would restore an unavailable APIService.
  - apiGroups: [addons.cluster.x-k8s.io]
    resources: [clusterresourcesets]
    verbs: [list]
  # Admission policies that block critical requests, or copy the guard's condition.
  - apiGroups: [admissionregistration.k8s.io]
    resources:
      - validatingadmissionpolicies
      - validatingadmissionpolicybindings
      - mutatingadmissionpolicies
      - mutatingadmissionpolicybindings
    verbs: [list]
