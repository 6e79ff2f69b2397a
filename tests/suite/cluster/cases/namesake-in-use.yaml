# The CRD's conversion calls kube-system/scaler; the Service is scaler/scaler, which an admission webhook also calls.
apiVersion: v1
kind: Namespace
metadata: {name: scaler}
---
apiVersion: v1
kind: Service
metadata: {name: scaler, namespace: scaler}
spec:
  selector: {app: scaler}
  ports:
  - {port: 443, targetPort: 8443}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: scaler, namespace: scaler}
spec:
  selector:
    matchLabels: {app: scaler}
  template:
    metadata:
      labels: {app: scaler}
    spec:
      containers:
      - name: c
        image: x
        ports:
        - {containerPort: 8443}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: claims.example.com}
spec:
  group: example.com
  scope: Cluster
  names: {plural: claims, kind: Claim}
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
        service: {namespace: kube-system, name: scaler}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: claims}
webhooks:
- name: claims.example.com
  clientConfig:
    service: {namespace: scaler, name: scaler, port: 443}
  rules:
  - apiGroups: [example.com]
    apiVersions: ['*']
    operations: [CREATE, UPDATE]
    resources: [claims]
  sideEffects: None
  admissionReviewVersions: [v1]
