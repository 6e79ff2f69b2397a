# The requests that a cluster cannot start or heal without, the most telling first. Each counts only
# while the rules call it critical. The rules cover more, such as an Ingress in kube-system, but a
# webhook on those deadlocks nothing.
#
# `in` is a namespace, `cluster`, `critical` (each namespace whose pods are critical) or `any`.

- why: start the CNI and other system pods
  in: critical
  user: system:serviceaccount:kube-system:daemon-set-controller
  resources: {pods: [CREATE, UPDATE, DELETE], pods/binding: [CREATE], pods/status: [UPDATE], pods/eviction: [CREATE]}

- why: let nodes join and report
  in: cluster
  user: system:node:node
  resources:
    nodes: [CREATE, UPDATE]
    nodes/status: [UPDATE]
    certificatesigningrequests.certificates.k8s.io: [CREATE]
    csinodes.storage.k8s.io: [CREATE, UPDATE]
- why: let nodes join and report
  in: cluster
  user: system:kube-controller-manager
  resources:
    nodes: [DELETE]
    certificatesigningrequests.certificates.k8s.io/approval: [UPDATE]
    certificatesigningrequests.certificates.k8s.io/status: [UPDATE]

- why: elect leaders
  in: critical
  user: system:kube-controller-manager
  resources: {leases.coordination.k8s.io: [CREATE, UPDATE]}
- why: keep nodes Ready
  in: kube-node-lease
  user: system:node:node
  resources: {leases.coordination.k8s.io: [CREATE, UPDATE]}

- why: install and configure system pods
  in: critical
  user: system:kube-controller-manager
  resources:
    serviceaccounts/token: [CREATE]
    serviceaccounts: [CREATE, UPDATE]
    secrets: [CREATE, UPDATE]
    configmaps: [CREATE, UPDATE]
    services: [CREATE, UPDATE]
    endpoints: [CREATE, UPDATE]
    endpointslices.discovery.k8s.io: [CREATE, UPDATE]
    daemonsets.apps: [CREATE, UPDATE]
    daemonsets.apps/status: [UPDATE]
    deployments.apps: [CREATE, UPDATE]
    replicasets.apps: [CREATE, UPDATE]
    controllerrevisions.apps: [CREATE]
    jobs.batch: [CREATE]
    roles.rbac.authorization.k8s.io: [CREATE, UPDATE]
    rolebindings.rbac.authorization.k8s.io: [CREATE, UPDATE]
- why: sign the cluster-info that new nodes read
  in: kube-public
  user: system:kube-controller-manager
  resources: {configmaps: [UPDATE]}

- why: start a new apiserver
  in: cluster
  user: system:apiserver
  resources:
    clusterroles.rbac.authorization.k8s.io: [CREATE, UPDATE]
    clusterrolebindings.rbac.authorization.k8s.io: [CREATE, UPDATE]
    priorityclasses.scheduling.k8s.io: [CREATE]
    flowschemas.flowcontrol.apiserver.k8s.io: [CREATE, UPDATE]
    prioritylevelconfigurations.flowcontrol.apiserver.k8s.io: [CREATE, UPDATE]
    servicecidrs.networking.k8s.io: [CREATE]
    ipaddresses.networking.k8s.io: [CREATE]
    apiservices.apiregistration.k8s.io: [CREATE, UPDATE]
- why: publish an apiserver's address
  in: default
  user: system:apiserver
  resources: {endpoints: [UPDATE], endpointslices.discovery.k8s.io: [UPDATE]}

- why: authenticate and authorize
  in: cluster
  user: system:node:node
  resources:
    tokenreviews.authentication.k8s.io: [CREATE]
    subjectaccessreviews.authorization.k8s.io: [CREATE]

- why: give system pods their volumes
  in: cluster
  user: system:serviceaccount:kube-system:attachdetach-controller
  resources: {volumeattachments.storage.k8s.io: [CREATE, DELETE]}
- why: give system pods their volumes
  in: cluster
  user: system:serviceaccount:kube-system:persistent-volume-binder
  resources: {persistentvolumes: [UPDATE]}

- why: let kubelets run and replace pods
  in: any
  user: system:node:node
  resources: {pods: [DELETE], pods/status: [UPDATE], serviceaccounts/token: [CREATE]}
- why: drop dead addresses from Services
  in: any
  user: system:serviceaccount:kube-system:endpointslice-controller
  resources: {endpoints: [UPDATE], endpointslices.discovery.k8s.io: [UPDATE]}

- why: let the CNI's operator install it
  in: cluster
  user: system:serviceaccount:tigera-operator:tigera-operator
  namespaceObject: calico-system
  resources: {namespaces: [CREATE, UPDATE]}
- why: let the CNI's operator install it
  in: cluster
  user: system:serviceaccount:openshift-network-operator:cluster-network-operator
  namespaceObject: openshift-ovn-kubernetes
  resources: {namespaces: [CREATE, UPDATE]}

- why: let the CNI register its resources
  in: cluster
  user: system:serviceaccount:kube-system:cilium-operator
  resources: {customresourcedefinitions.apiextensions.k8s.io: [CREATE, UPDATE]}

# Most clusters lack these kinds, so they count only for a webhook that names their API group.
- why: let the CNI give pods addresses
  in: cluster
  user: system:serviceaccount:kube-system:calico-node
  custom: true
  resources:
    ipamblocks.crd.projectcalico.org: [CREATE, UPDATE]
    ipamhandles.crd.projectcalico.org: [CREATE, UPDATE]
    blockaffinities.crd.projectcalico.org: [CREATE, UPDATE]
- why: let the CNI give pods addresses
  in: cluster
  user: system:serviceaccount:kube-system:cilium
  custom: true
  resources: {ciliumnodes.cilium.io: [CREATE, UPDATE], ciliumidentities.cilium.io: [CREATE]}
- why: let the CNI give pods addresses
  in: any
  user: system:serviceaccount:kube-system:cilium
  custom: true
  resources: {ciliumendpoints.cilium.io: [CREATE, UPDATE]}
