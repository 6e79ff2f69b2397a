# What `status --cluster` and `report` need, for a guard named webhook-guard in kube-system.
# `report --recheck` needs more; see reference/security.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: webhook-guard-report
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [webhook-guard-record, webhook-guard-status]
    verbs: [get]
---
# For `report` alone.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: webhook-guard-report
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [list]
  # The rest is for the objects made while nothing was recorded. `report` asks only for their metadata, but
  # this right reads them whole. It works without, and says what it could not list.
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, configmaps, services, serviceaccounts]
    verbs: [list]
  - apiGroups: [apps]
    resources: [daemonsets, deployments, statefulsets]
    verbs: [list]
  - apiGroups: [batch]
    resources: [jobs, cronjobs]
    verbs: [list]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [list]
  # For `report --recheck`, to see whether a policy has a copy of the guard's condition.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, mutatingadmissionpolicies]
    verbs: [list]
