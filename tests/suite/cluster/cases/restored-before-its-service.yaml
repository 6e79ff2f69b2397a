# A restore has brought back the configuration, but not yet its Service; the restore's next objects are refused.
apiVersion: v1
kind: Namespace
metadata: {name: monitoring}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: rules.monitoring.example.com}
spec:
  group: monitoring.example.com
  scope: Namespaced
  names: {plural: rules, kind: Rule}
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema: {type: object}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: rules
  labels: {velero.io/restore-name: r1}
webhooks:
- name: rules.example.com
  clientConfig:
    service: {namespace: monitoring, name: operator, port: 443}
  rules:
  - apiGroups: [monitoring.example.com]
    apiVersions: ['*']
    operations: [CREATE, UPDATE]
    resources: [rules]
  sideEffects: None
  admissionReviewVersions: [v1]
