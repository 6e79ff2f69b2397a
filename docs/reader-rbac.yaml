# What the commands `doctor` and `drill` use beyond doctor-rbac.yaml. None of it is a Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: webhook-guard-reader
rules:
  # The apiserver's count of failed calls.
  - nonResourceURLs: [/metrics]
    verbs: [get]
  # Whether what pods and admission policies need exists, and which ClusterResourceSet holds an APIService.
  - apiGroups: [""]
    resources: [configmaps, namespaces, serviceaccounts]
    verbs: [get]
  # A Service in the wrong namespace.
  - apiGroups: [""]
    resources: [services]
    verbs: [list]
  # What `drill` must start.
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [list]
  # These two reach any pod. Only doctor uses them, and it can do without.
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [services/proxy]
    verbs: [get]
