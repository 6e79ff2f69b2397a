# A dead fail-closed webhook on evictions outside kube-system: no node can be drained.
apiVersion: v1
kind: Namespace
metadata: {name: virt}
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: virt}
spec:
  selector: {app: api}
  ports:
  - {port: 443, targetPort: 8443}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: api, namespace: virt}
spec:
  selector:
    matchLabels: {app: api}
  template:
    metadata:
      labels: {app: api}
    spec:
      containers:
      - name: c
        image: x
        ports:
        - {containerPort: 8443}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: evictions}
webhooks:
- name: evictions.example.com
  clientConfig:
    service: {namespace: virt, name: api, port: 443}
  rules:
  - apiGroups: ['']
    apiVersions: ['*']
    operations: [CREATE]
    resources: [pods/eviction]
  sideEffects: None
  admissionReviewVersions: [v1]
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: [kube-system]
