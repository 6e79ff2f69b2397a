# The webhook makes its certificate in memory from the CA Secret that the annotation names; no pod mounts it, and the injector is off.
apiVersion: v1
kind: Namespace
metadata: {name: hooks}
---
apiVersion: v1
kind: Service
metadata: {name: hook, namespace: hooks}
spec:
  selector: {app: hook}
  ports:
  - {port: 443, targetPort: 8443}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: hook, namespace: hooks}
spec:
  selector:
    matchLabels: {app: hook}
  template:
    metadata:
      labels: {app: hook}
    spec:
      containers:
      - name: c
        image: x
        ports:
        - {containerPort: 8443}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: certificates.example.com
  annotations: {cert-manager.io/inject-ca-from-secret: hooks/hook-ca}
spec:
  group: example.com
  scope: Namespaced
  names: {plural: certificates, kind: Certificate}
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema: {type: object}
  - name: v1beta1
    served: true
    storage: false
    schema:
      openAPIV3Schema: {type: object}
  conversion:
    strategy: Webhook
    webhook:
      conversionReviewVersions: [v1]
      clientConfig:
        service: {namespace: hooks, name: hook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: hook
  annotations: {cert-manager.io/inject-ca-from-secret: hooks/hook-ca}
webhooks:
- name: hook.example.com
  clientConfig:
    service: {namespace: hooks, name: hook, port: 443}
  rules:
  - apiGroups: [example.com]
    apiVersions: ['*']
    operations: [CREATE, UPDATE]
    resources: [certificates]
  sideEffects: None
  admissionReviewVersions: [v1]
