# A live Ignore webhook that denies every eviction.
apiVersion: v1
kind: Namespace
metadata: {name: hooks}
---
apiVersion: v1
kind: Service
metadata: {name: drainer, namespace: hooks}
spec:
  selector: {app: drainer}
  ports:
  - {port: 443, targetPort: 8443}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: drainer, namespace: hooks}
spec:
  selector:
    matchLabels: {app: drainer}
  template:
    metadata:
      labels: {app: drainer}
    spec:
      containers:
      - name: c
        image: x
        ports:
        - {containerPort: 8443}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: drainer}
webhooks:
- name: drainer.example.com
  clientConfig:
    service: {namespace: hooks, name: drainer, port: 443}
  rules:
  - apiGroups: ['']
    apiVersions: ['*']
    operations: [CREATE]
    resources: [pods/eviction]
  sideEffects: None
  admissionReviewVersions: [v1]
  failurePolicy: Ignore
