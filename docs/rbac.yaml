# What `serve` needs under `cluster`, for a guard named webhook-guard in kube-system that protects
# my-webhook. The chart renders the same from its values, with `witness: true`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: webhook-guard
rules:
  # To follow the originals, and to fit all twins into one time budget.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [list, watch]
  # The match condition, and `inline`.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [my-webhook]
    verbs: [patch]
  # The twins. Server-side apply lets RBAC limit creation by name.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [my-webhook--guard]
    verbs: [create, patch, delete]
  # To prove reach, and to share state between replicas.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [0--webhook-guard-canary]
    verbs: [create, patch]
  # No such API exists. The guard's conditions hold only while its service account has this right.
  - apiGroups: [webhook-guard]
    resources: [installations]
    resourceNames: [webhook-guard]
    verbs: [get]
  # To find webhooks without DNS or kube-proxy. It watches only their own Services.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # The evidence of which CNI and platform are installed.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings]
    verbs: [list, watch]
  # To see which entries' selectors could block a cold start. It reads only the critical ones and the webhooks' own.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # For an Event on an object that got in, and that the webhook then denies.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # The rest lets it see what the apiserver sees. It works without, and says what it cannot see.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [0--webhook-guard-witness]
    verbs: [create, patch]
  # To see a copy of the condition.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, mutatingadmissionpolicies]
    verbs: [list, watch]
  # To hold the condition against an owner that keeps removing it.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingadmissionpolicies, mutatingadmissionpolicybindings]
    resourceNames: [webhook-guard-hold-mutating, webhook-guard-hold-validating]
    verbs: [create, patch, delete]
  # The apiserver asks this of whoever makes the twins a policy's parameters.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [get]
  # To notice a hang or an error after the handshake.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  - nonResourceURLs: [/metrics]
    verbs: [get]
---
# In the guard's own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: webhook-guard
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [webhook-guard-ca]
    verbs: [get, create, patch]
  # For the canary's dry run; nothing is stored.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [webhook-guard-canary]
    verbs: [create, patch]
  # The record and the replicas' status. Without this it keeps only its ledger.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [webhook-guard-record, webhook-guard-status]
    verbs: [get, create, patch]
---
# Always in kube-system, wherever the guard runs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: webhook-guard-events
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
