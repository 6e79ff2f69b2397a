# The twin. Apply it first, and remove it last. The guard fills in its caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  annotations:
    admissions.enforcer/disabled: "true"
    webhook-guard/twin: "{\"format\":1,\"madeBy\":\"render\",\"stamp\":0,\"token\":\"811c80c4ec68262ee0de9224c7e0001c\",\"mode\":\"split\",\"maxWaitMs\":30000,\"address\":{\"url\":\"https://GUARD-ADDRESS\"},\"ownNamespace\":true,\"rules\":[{\"name\":\"core/system-namespaces\",\"namespaces\":[\"kube-system\",\"kube-node-lease\",\"kube-public\"]},{\"name\":\"core/apiserver\",\"users\":[\"system:apiserver\"]},{\"name\":\"core/kubelets\",\"groups\":[\"system:nodes\",\"system:bootstrappers\",\"system:bootstrappers:*\"],\"resources\":[\"nodes\",\"nodes/status\",\"certificatesigningrequests.certificates.k8s.io\",\"csinodes.storage.k8s.io\",\"pods/status\",\"serviceaccounts/token\",\"events\",\"events.events.k8s.io\",\"tokenreviews.authentication.k8s.io\",\"subjectaccessreviews.authorization.k8s.io\",\"localsubjectaccessreviews.authorization.k8s.io\",\"selfsubjectaccessreviews.authorization.k8s.io\"]},{\"name\":\"core/kubelet-pod-deletion\",\"groups\":[\"system:nodes\"],\"resources\":[\"pods\"],\"operations\":[\"DELETE\"]},{\"name\":\"core/control-plane\",\"users\":[\"system:kube-controller-manager\",\"system:kube-scheduler\",\"system:serviceaccount:kube-system:*\"],\"resources\":[\"nodes\",\"nodes/status\",\"certificatesigningrequests.certificates.k8s.io\",\"certificatesigningrequests.certificates.k8s.io/approval\",\"certificatesigningrequests.certificates.k8s.io/status\",\"tokenreviews.authentication.k8s.io\",\"subjectaccessreviews.authorization.k8s.io\",\"localsubjectaccessreviews.authorization.k8s.io\",\"selfsubjectaccessreviews.authorization.k8s.io\"]},{\"name\":\"core/konnectivity\",\"users\":[\"system:konnectivity-server\"],\"resources\":[\"tokenreviews.authentication.k8s.io\"]},{\"name\":\"core/pod-status\",\"users\":[\"system:kube-scheduler\",\"system:serviceaccount:kube-system:node-controller\",\"system:serviceaccount:kube-system:pod-garbage-collector\"],\"resources\":[\"pods/status\"]},{\"name\":\"core/pod-deletion\",\"users\":[\"system:kube-scheduler\",\"system:serviceaccount:kube-system:node-controller\",\"system:serviceaccount:kube-system:pod-garbage-collector\"],\"resources\":[\"pods\"],\"operations\":[\"DELETE\"]},{\"name\":\"core/endpoints\",\"users\":[\"system:serviceaccount:kube-system:endpoint-controller\",\"system:serviceaccount:kube-system:endpointslice-controller\"],\"resources\":[\"endpoints\",\"endpointslices.discovery.k8s.io\"],\"operations\":[\"UPDATE\"]},{\"name\":\"core/volume-attachments\",\"users\":[\"system:serviceaccount:kube-system:attachdetach-controller\"],\"resources\":[\"volumeattachments.storage.k8s.io\",\"volumeattachments.storage.k8s.io/status\"]},{\"name\":\"core/volume-binding\",\"users\":[\"system:serviceaccount:kube-system:persistent-volume-binder\"],\"resources\":[\"persistentvolumes\",\"persistentvolumes/status\"],\"operations\":[\"UPDATE\"]},{\"name\":\"core/role-aggregation\",\"users\":[\"system:serviceaccount:kube-system:clusterrole-aggregation-controller\"],\"resources\":[\"clusterroles.rbac.authorization.k8s.io\"]},{\"name\":\"antrea/accounts\",\"users\":[\"system:serviceaccount:kube-system:antrea-agent\",\"system:serviceaccount:kube-system:antrea-controller\"]},{\"name\":\"aws/accounts\",\"users\":[\"system:serviceaccount:kube-system:aws-node\"]},{\"name\":\"calico/accounts\",\"users\":[\"system:serviceaccount:kube-system:calico-node\",\"system:serviceaccount:kube-system:calico-cni-plugin\",\"system:serviceaccount:kube-system:calico-kube-controllers\"]},{\"name\":\"calico/operator-namespaces\",\"namespaces\":[\"tigera-operator\",\"calico-system\",\"calico-apiserver\"]},{\"name\":\"calico/operator-accounts\",\"users\":[\"system:serviceaccount:tigera-operator:tigera-operator\",\"system:serviceaccount:calico-system:calico-node\",\"system:serviceaccount:calico-system:calico-cni-plugin\",\"system:serviceaccount:calico-system:calico-kube-controllers\",\"system:serviceaccount:calico-system:calico-typha\"]},{\"name\":\"canal/accounts\",\"users\":[\"system:serviceaccount:kube-system:canal\",\"system:serviceaccount:kube-system:calico-cni-plugin\",\"system:serviceaccount:kube-system:calico-kube-controllers\"]},{\"name\":\"cilium/accounts\",\"users\":[\"system:serviceaccount:kube-system:cilium\",\"system:serviceaccount:kube-system:cilium-operator\",\"system:serviceaccount:kube-system:cilium-envoy\"]},{\"name\":\"flannel/namespaces\",\"namespaces\":[\"kube-flannel\"]},{\"name\":\"flannel/accounts\",\"users\":[\"system:serviceaccount:kube-flannel:flannel\"]},{\"name\":\"kube-router/accounts\",\"users\":[\"system:serviceaccount:kube-system:kube-router\"]},{\"name\":\"multus/accounts\",\"users\":[\"system:serviceaccount:kube-system:multus\"]},{\"name\":\"ovn/namespaces\",\"namespaces\":[\"openshift-ovn-kubernetes\",\"openshift-network-operator\",\"openshift-network-node-identity\",\"openshift-multus\"]},{\"name\":\"ovn/accounts\",\"users\":[\"system:serviceaccount:openshift-ovn-kubernetes:ovn-kubernetes-node\",\"system:serviceaccount:openshift-ovn-kubernetes:ovn-kubernetes-control-plane\",\"system:serviceaccount:openshift-network-operator:cluster-network-operator\",\"system:serviceaccount:openshift-network-node-identity:network-node-identity\",\"system:serviceaccount:openshift-multus:multus\",\"system:serviceaccount:openshift-multus:multus-ancillary-tools\"]},{\"name\":\"ovn/node-certificates\",\"users\":[\"system:ovn-node:*\"]},{\"name\":\"ovn/multus-certificates\",\"groups\":[\"system:multus\"]},{\"name\":\"weave/accounts\",\"users\":[\"system:serviceaccount:kube-system:weave-net\"]},{\"name\":\"guard-namespace\",\"namespaces\":[\"kube-system\"]}]}"
  labels:
    app.kubernetes.io/managed-by: webhook-guard
    remediation.webhook.shoot.gardener.cloud/exclude: "true"
  name: rendered--guard
webhooks:
- admissionReviewVersions:
  - v1
  clientConfig:
    url: https://GUARD-ADDRESS/twin/811c80c4ec68262ee0de9224c7e0001c/5587e82d901d
  failurePolicy: Ignore
  matchConditions:
  - expression: |-
      [request.resource.resource + (request.resource.group == "" ? "" : "." + request.resource.group) + (has(request.subResource) && request.subResource != "" ? "/" + request.subResource : "")].exists(resource,
      [has(request.namespace) && !(request.resource.group == "" && request.resource.resource == "namespaces") ? request.namespace : ""].exists(ns,
      [has(request.userInfo.username) ? request.userInfo.username : ""].exists(user,
      request.operation == "CONNECT" ? (false) :
      resource == "pods/ephemeralcontainers" ? (false) :
      resource == "namespaces" && request.operation == "DELETE" ? (false) :
      ns in ["kube-system", "kube-node-lease", "kube-public", "tigera-operator", "calico-system", "calico-apiserver", "kube-flannel", "openshift-ovn-kubernetes", "openshift-network-operator", "openshift-network-node-identity", "openshift-multus"] ||
      (user in ["system:apiserver", "system:serviceaccount:kube-system:antrea-agent", "system:serviceaccount:kube-system:antrea-controller", "system:serviceaccount:kube-system:aws-node", "system:serviceaccount:kube-system:calico-node", "system:serviceaccount:kube-system:calico-cni-plugin", "system:serviceaccount:kube-system:calico-kube-controllers", "system:serviceaccount:tigera-operator:tigera-operator", "system:serviceaccount:calico-system:calico-node", "system:serviceaccount:calico-system:calico-cni-plugin", "system:serviceaccount:calico-system:calico-kube-controllers", "system:serviceaccount:calico-system:calico-typha", "system:serviceaccount:kube-system:canal", "system:serviceaccount:kube-system:cilium", "system:serviceaccount:kube-system:cilium-operator", "system:serviceaccount:kube-system:cilium-envoy", "system:serviceaccount:kube-flannel:flannel", "system:serviceaccount:kube-system:kube-router", "system:serviceaccount:kube-system:multus", "system:serviceaccount:openshift-ovn-kubernetes:ovn-kubernetes-node", "system:serviceaccount:openshift-ovn-kubernetes:ovn-kubernetes-control-plane", "system:serviceaccount:openshift-network-operator:cluster-network-operator", "system:serviceaccount:openshift-network-node-identity:network-node-identity", "system:serviceaccount:openshift-multus:multus", "system:serviceaccount:openshift-multus:multus-ancillary-tools", "system:serviceaccount:kube-system:weave-net"] || user.startsWith("system:ovn-node:")) ||
      resource in ["nodes", "nodes/status", "certificatesigningrequests.certificates.k8s.io", "csinodes.storage.k8s.io", "pods/status", "serviceaccounts/token", "events", "events.events.k8s.io", "tokenreviews.authentication.k8s.io", "subjectaccessreviews.authorization.k8s.io", "localsubjectaccessreviews.authorization.k8s.io", "selfsubjectaccessreviews.authorization.k8s.io"] && has(request.userInfo.groups) && request.userInfo.groups.exists(g, (g in ["system:nodes", "system:bootstrappers"] || g.startsWith("system:bootstrappers:"))) ||
      resource == "pods" && request.operation == "DELETE" && has(request.userInfo.groups) && request.userInfo.groups.exists(g, g == "system:nodes") ||
      (user in ["system:kube-controller-manager", "system:kube-scheduler"] || user.startsWith("system:serviceaccount:kube-system:")) && resource in ["nodes", "nodes/status", "certificatesigningrequests.certificates.k8s.io", "certificatesigningrequests.certificates.k8s.io/approval", "certificatesigningrequests.certificates.k8s.io/status", "tokenreviews.authentication.k8s.io", "subjectaccessreviews.authorization.k8s.io", "localsubjectaccessreviews.authorization.k8s.io", "selfsubjectaccessreviews.authorization.k8s.io"] ||
      user == "system:konnectivity-server" && resource == "tokenreviews.authentication.k8s.io" ||
      user in ["system:kube-scheduler", "system:serviceaccount:kube-system:node-controller", "system:serviceaccount:kube-system:pod-garbage-collector"] && resource == "pods/status" ||
      user in ["system:kube-scheduler", "system:serviceaccount:kube-system:node-controller", "system:serviceaccount:kube-system:pod-garbage-collector"] && resource == "pods" && request.operation == "DELETE" ||
      user in ["system:serviceaccount:kube-system:endpoint-controller", "system:serviceaccount:kube-system:endpointslice-controller"] && resource in ["endpoints", "endpointslices.discovery.k8s.io"] && request.operation == "UPDATE" ||
      user == "system:serviceaccount:kube-system:attachdetach-controller" && resource in ["volumeattachments.storage.k8s.io", "volumeattachments.storage.k8s.io/status"] ||
      user == "system:serviceaccount:kube-system:persistent-volume-binder" && resource in ["persistentvolumes", "persistentvolumes/status"] && request.operation == "UPDATE" ||
      user == "system:serviceaccount:kube-system:clusterrole-aggregation-controller" && resource == "clusterroles.rbac.authorization.k8s.io" ||
      has(request.userInfo.groups) && request.userInfo.groups.exists(g, g == "system:multus"))))
    name: webhook-guard
  matchPolicy: Equivalent
  name: webhook-guard.rendered.example.com
  namespaceSelector: {}
  objectSelector: {}
  rules:
  - apiGroups:
    - ""
    apiVersions:
    - v1
    operations:
    - CREATE
    resources:
    - pods
    scope: "*"
  sideEffects: None
  timeoutSeconds: 12
---
# A patch to the original: for kustomize, or `kubectl patch --patch-file`.
# It repeats the owner's own conditions, since kustomize replaces that list: render it again when they change.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: rendered
webhooks:
- matchConditions:
  - expression: |-
      !([request.resource.resource + (request.resource.group == "" ? "" : "." + request.resource.group) + (has(request.subResource) && request.subResource != "" ? "/" + request.subResource : "")].exists(resource,
      [has(request.namespace) && !(request.resource.group == "" && request.resource.resource == "namespaces") ? request.namespace : ""].exists(ns,
      [has(request.userInfo.username) ? request.userInfo.username : ""].exists(user,
      request.operation == "CONNECT" ? (false) :
      resource == "pods/ephemeralcontainers" ? (false) :
      resource == "namespaces" && request.operation == "DELETE" ? (false) :
      ns in ["kube-system", "kube-node-lease", "kube-public", "tigera-operator", "calico-system", "calico-apiserver", "kube-flannel", "openshift-ovn-kubernetes", "openshift-network-operator", "openshift-network-node-identity", "openshift-multus"] ||
      (user in ["system:apiserver", "system:serviceaccount:kube-system:antrea-agent", "system:serviceaccount:kube-system:antrea-controller", "system:serviceaccount:kube-system:aws-node", "system:serviceaccount:kube-system:calico-node", "system:serviceaccount:kube-system:calico-cni-plugin", "system:serviceaccount:kube-system:calico-kube-controllers", "system:serviceaccount:tigera-operator:tigera-operator", "system:serviceaccount:calico-system:calico-node", "system:serviceaccount:calico-system:calico-cni-plugin", "system:serviceaccount:calico-system:calico-kube-controllers", "system:serviceaccount:calico-system:calico-typha", "system:serviceaccount:kube-system:canal", "system:serviceaccount:kube-system:cilium", "system:serviceaccount:kube-system:cilium-operator", "system:serviceaccount:kube-system:cilium-envoy", "system:serviceaccount:kube-flannel:flannel", "system:serviceaccount:kube-system:kube-router", "system:serviceaccount:kube-system:multus", "system:serviceaccount:openshift-ovn-kubernetes:ovn-kubernetes-node", "system:serviceaccount:openshift-ovn-kubernetes:ovn-kubernetes-control-plane", "system:serviceaccount:openshift-network-operator:cluster-network-operator", "system:serviceaccount:openshift-network-node-identity:network-node-identity", "system:serviceaccount:openshift-multus:multus", "system:serviceaccount:openshift-multus:multus-ancillary-tools", "system:serviceaccount:kube-system:weave-net"] || user.startsWith("system:ovn-node:")) ||
      resource in ["nodes", "nodes/status", "certificatesigningrequests.certificates.k8s.io", "csinodes.storage.k8s.io", "pods/status", "serviceaccounts/token", "events", "events.events.k8s.io", "tokenreviews.authentication.k8s.io", "subjectaccessreviews.authorization.k8s.io", "localsubjectaccessreviews.authorization.k8s.io", "selfsubjectaccessreviews.authorization.k8s.io"] && has(request.userInfo.groups) && request.userInfo.groups.exists(g, (g in ["system:nodes", "system:bootstrappers"] || g.startsWith("system:bootstrappers:"))) ||
      resource == "pods" && request.operation == "DELETE" && has(request.userInfo.groups) && request.userInfo.groups.exists(g, g == "system:nodes") ||
      (user in ["system:kube-controller-manager", "system:kube-scheduler"] || user.startsWith("system:serviceaccount:kube-system:")) && resource in ["nodes", "nodes/status", "certificatesigningrequests.certificates.k8s.io", "certificatesigningrequests.certificates.k8s.io/approval", "certificatesigningrequests.certificates.k8s.io/status", "tokenreviews.authentication.k8s.io", "subjectaccessreviews.authorization.k8s.io", "localsubjectaccessreviews.authorization.k8s.io", "selfsubjectaccessreviews.authorization.k8s.io"] ||
      user == "system:konnectivity-server" && resource == "tokenreviews.authentication.k8s.io" ||
      user in ["system:kube-scheduler", "system:serviceaccount:kube-system:node-controller", "system:serviceaccount:kube-system:pod-garbage-collector"] && resource == "pods/status" ||
      user in ["system:kube-scheduler", "system:serviceaccount:kube-system:node-controller", "system:serviceaccount:kube-system:pod-garbage-collector"] && resource == "pods" && request.operation == "DELETE" ||
      user in ["system:serviceaccount:kube-system:endpoint-controller", "system:serviceaccount:kube-system:endpointslice-controller"] && resource in ["endpoints", "endpointslices.discovery.k8s.io"] && request.operation == "UPDATE" ||
      user == "system:serviceaccount:kube-system:attachdetach-controller" && resource in ["volumeattachments.storage.k8s.io", "volumeattachments.storage.k8s.io/status"] ||
      user == "system:serviceaccount:kube-system:persistent-volume-binder" && resource in ["persistentvolumes", "persistentvolumes/status"] && request.operation == "UPDATE" ||
      user == "system:serviceaccount:kube-system:clusterrole-aggregation-controller" && resource == "clusterroles.rbac.authorization.k8s.io" ||
      has(request.userInfo.groups) && request.userInfo.groups.exists(g, g == "system:multus")))))
    name: webhook-guard-rendered
  name: rendered.example.com
