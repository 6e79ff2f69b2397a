# A fail-closed webhook on nodes, in an AKS cluster that is stopped and started, so the guard goes too.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: aks-service-rolebinding}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
---
apiVersion: v1
kind: Namespace
metadata: {name: policy}
---
apiVersion: v1
kind: Service
metadata: {name: policy, namespace: policy}
spec:
  selector: {app: policy}
  ports:
  - {port: 443, targetPort: 8443}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: policy, namespace: policy}
spec:
  selector:
    matchLabels: {app: policy}
  template:
    metadata:
      labels: {app: policy}
    spec:
      containers:
      - name: c
        image: x
        ports:
        - {containerPort: 8443}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: policy}
webhooks:
- name: policy.example.com
  clientConfig:
    service: {namespace: policy, name: policy, port: 443}
  rules:
  - apiGroups: ['']
    apiVersions: ['*']
    operations: [CREATE, UPDATE]
    resources: [nodes]
  sideEffects: None
  admissionReviewVersions: [v1]
