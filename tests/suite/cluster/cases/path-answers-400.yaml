# A leftover configuration calls a path that the upgraded server answers with HTTP 400.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: nodeclaims.karpenter.sh}
spec:
  group: karpenter.sh
  scope: Cluster
  names: {plural: nodeclaims, kind: NodeClaim}
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema: {type: object}
---
apiVersion: v1
kind: Service
metadata: {name: karpenter, namespace: hooks}
spec:
  selector: {app: karpenter}
  ports:
  - {port: 443, targetPort: 8443}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: karpenter, namespace: hooks}
spec:
  selector:
    matchLabels: {app: karpenter}
  template:
    metadata:
      labels: {app: karpenter}
    spec:
      containers:
      - name: c
        image: x
        ports:
        - {containerPort: 8443}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: claims}
webhooks:
- name: claims.example.com
  clientConfig:
    service: {namespace: hooks, name: karpenter, port: 443}
  rules:
  - apiGroups: [karpenter.sh]
    apiVersions: ['*']
    operations: [CREATE, UPDATE]
    resources: [nodeclaims]
  sideEffects: None
  admissionReviewVersions: [v1]
