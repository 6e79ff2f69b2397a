# One operator registers its webhooks when it starts, and another fills in its entry's rules then.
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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: policy}
rules:
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  verbs: [create, update]
---
apiVersion: v1
kind: Namespace
metadata: {name: builds}
---
apiVersion: v1
kind: Service
metadata: {name: hook, namespace: builds}
spec:
  selector: {app: hook}
  ports:
  - {port: 443, targetPort: 8443}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: hook, namespace: builds}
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: builds}
webhooks:
- name: builds.example.com
  clientConfig:
    service: {namespace: builds, name: hook, port: 443}
  sideEffects: None
  admissionReviewVersions: [v1]
