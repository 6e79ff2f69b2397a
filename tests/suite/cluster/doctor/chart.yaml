---
# Source: hook/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: hook
spec:
  selector:
    app: hook
  ports:
    - port: 443
      targetPort: webhook
---
# Source: hook/templates/unused.yaml
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hook
  annotations:
spec:
  template:
    metadata:
      labels:
        app: hook
    spec:
      containers:
        - name: hook
          ports:
            - name: https
              containerPort: 8443
---
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: hook
spec:
  ports: unrelated
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: hook
webhooks:
  - name: hook.example.com
    clientConfig:
      service:
        namespace: hooks
        name: hook
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    sideEffects: None
    admissionReviewVersions: [v1]
