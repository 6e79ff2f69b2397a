# A working admission policy refuses the older CRDs that the platform's manifest sync applies.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: routes.example.com
  annotations: {bundle: '1.5'}
spec:
  group: example.com
  scope: Cluster
  names: {plural: routes, kind: Route}
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema: {type: object}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: no-downgrade}
spec:
  matchConstraints:
    resourceRules:
    - apiGroups: [apiextensions.k8s.io]
      apiVersions: ['*']
      operations: [CREATE, UPDATE]
      resources: [customresourcedefinitions]
  validations:
  - {expression: 'object.metadata.name != ''routes.example.com'' || object.metadata.annotations[''bundle''] >= ''1.5'''}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: no-downgrade}
spec:
  policyName: no-downgrade
  validationActions: [Deny]
