# What a cluster needs in order to start and heal. A request is critical if any rule matches it.

- name: core
  rules:
    # Pods, leases, tokens, secrets and services here are what a node needs to start.
    - name: system-namespaces
      namespaces: [kube-system, kube-node-lease, kube-public]

    # A new apiserver does not start until its own writes succeed.
    - name: apiserver
      users: ["system:apiserver"]

    # Nodes must join, report and replace pods, and `kubectl logs` must work.
    - name: kubelets
      groups: ["system:nodes", "system:bootstrappers", "system:bootstrappers:*"]
      resources:
        - nodes
        - nodes/status
        - certificatesigningrequests.certificates.k8s.io
        - csinodes.storage.k8s.io
        - pods/status
        - serviceaccounts/token
        - events
        - events.events.k8s.io
        - tokenreviews.authentication.k8s.io
        - subjectaccessreviews.authorization.k8s.io
        - localsubjectaccessreviews.authorization.k8s.io
        - selfsubjectaccessreviews.authorization.k8s.io
    - name: kubelet-pod-deletion
      groups: ["system:nodes"]
      resources: [pods]
      operations: [DELETE]

    # Nodes must be approved, tainted and given addresses.
    - name: control-plane
      users: ["system:kube-controller-manager", "system:kube-scheduler", "system:serviceaccount:kube-system:*"]
      resources:
        - nodes
        - nodes/status
        - certificatesigningrequests.certificates.k8s.io
        - certificatesigningrequests.certificates.k8s.io/approval
        - certificatesigningrequests.certificates.k8s.io/status
        - tokenreviews.authentication.k8s.io
        - subjectaccessreviews.authorization.k8s.io
        - localsubjectaccessreviews.authorization.k8s.io
        - selfsubjectaccessreviews.authorization.k8s.io

    # Konnectivity reviews each agent's token before it opens the tunnel to webhooks.
    # Source: kubernetes/website content/en/examples/admin/konnectivity/konnectivity-rbac.yaml
    - name: konnectivity
      users: ["system:konnectivity-server"]
      resources: [tokenreviews.authentication.k8s.io]

    # A critical pod must be able to preempt, and a dead node's pods must go.
    - name: pod-status
      users: &pod-removers
        - system:kube-scheduler
        - system:serviceaccount:kube-system:node-controller
        - system:serviceaccount:kube-system:pod-garbage-collector
      resources: [pods/status]
    - name: pod-deletion
      users: *pod-removers
      resources: [pods]
      operations: [DELETE]

    # Services must drop dead addresses.
    - name: endpoints
      users:
        - system:serviceaccount:kube-system:endpoint-controller
        - system:serviceaccount:kube-system:endpointslice-controller
      resources: [endpoints, endpointslices.discovery.k8s.io]
      operations: [UPDATE]

    # Critical pods need their volumes and their roles.
    - name: volume-attachments
      users: ["system:serviceaccount:kube-system:attachdetach-controller"]
      resources: [volumeattachments.storage.k8s.io, volumeattachments.storage.k8s.io/status]
    - name: volume-binding
      users: ["system:serviceaccount:kube-system:persistent-volume-binder"]
      resources: [persistentvolumes, persistentvolumes/status]
      operations: [UPDATE]
    - name: role-aggregation
      users: ["system:serviceaccount:kube-system:clusterrole-aggregation-controller"]
      resources: [clusterroles.rbac.authorization.k8s.io]

    # A broken node must be cordoned and removed. No rule can tell a cordon from another update of a node.
    - name: node-maintenance
      groups: &administrators ["system:masters", "kubeadm:cluster-admins", "system:cluster-admins"]
      resources: [nodes]
      operations: [UPDATE, DELETE]

# Not a default: while a webhook on pods is down, an evicted tenant's pod cannot be replaced.
- name: drain
  rules:
    - name: administrators
      groups: *administrators
      resources: [pods/eviction]
    # The autoscalers' usual accounts, and the users with which platforms replace nodes.
    - name: autoscalers
      users:
        - system:serviceaccount:kube-system:cluster-autoscaler*
        - system:serviceaccount:kube-system:karpenter
        - system:serviceaccount:kube-system:karpenter-sa
        - system:serviceaccount:karpenter:karpenter
        - system:serviceaccount:openshift-machine-config-operator:machine-config-controller
        - system:serviceaccount:openshift-machine-api:machine-api-controllers
        - system:cluster-autoscaler
        - eks:node-manager
        - aksService
      resources: [pods/eviction]
