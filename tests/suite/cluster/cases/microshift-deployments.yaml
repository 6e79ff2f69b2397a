# MicroShift applies its own Deployments as it starts, and a dead webhook refuses some.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: openshift-dns}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
---
apiVersion: v1
kind: Namespace
metadata: {name: openshift-service-ca}
---
apiVersion: v1
kind: Namespace
metadata: {name: openshift-ingress}
---
apiVersion: v1
kind: Namespace
metadata: {name: openshift-storage}
---
apiVersion: v1
kind: Namespace
metadata: {name: queue}
---
apiVersion: v1
kind: Service
metadata: {name: queue, namespace: queue}
spec:
  selector: {app: queue}
  ports:
  - {port: 443, targetPort: 8443}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: queue, namespace: queue}
spec:
  selector:
    matchLabels: {app: queue}
  template:
    metadata:
      labels: {app: queue}
    spec:
      containers:
      - name: c
        image: x
        ports:
        - {containerPort: 8443}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: queue}
webhooks:
- name: queue.example.com
  clientConfig:
    service: {namespace: queue, name: queue, port: 443}
  rules:
  - apiGroups: [apps]
    apiVersions: ['*']
    operations: [CREATE, UPDATE]
    resources: [deployments]
  sideEffects: None
  admissionReviewVersions: [v1]
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: [kube-system, queue]
