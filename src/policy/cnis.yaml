# `cni` stands for all of these. A CNI's accounts are critical wherever they write: they annotate nodes
# and tenants' pods, and make cluster-scoped objects and namespaces. A namespace other than kube-system
# counts only once a ClusterRoleBinding names one of these accounts in it, or where the preset is named.

- name: antrea
  rules:
    - name: accounts
      users:
        - system:serviceaccount:kube-system:antrea-agent
        - system:serviceaccount:kube-system:antrea-controller

- name: aws
  rules:
    - name: accounts
      users: ["system:serviceaccount:kube-system:aws-node"]

- name: calico
  operator: {namespace: tigera-operator, installs: calico-system, account: calico-node}
  otherAccounts: ["system:serviceaccount:calico-apiserver:calico-apiserver"]
  rules:
    - name: accounts
      users:
        - system:serviceaccount:kube-system:calico-node
        - system:serviceaccount:kube-system:calico-cni-plugin
        - system:serviceaccount:kube-system:calico-kube-controllers
    - name: operator-namespaces
      namespaces: [tigera-operator, calico-system, calico-apiserver]
    - name: operator-accounts
      users:
        - system:serviceaccount:tigera-operator:tigera-operator
        - system:serviceaccount:calico-system:calico-node
        - system:serviceaccount:calico-system:calico-cni-plugin
        - system:serviceaccount:calico-system:calico-kube-controllers
        - system:serviceaccount:calico-system:calico-typha

- name: canal
  rules:
    - name: accounts
      users:
        - system:serviceaccount:kube-system:canal
        - system:serviceaccount:kube-system:calico-cni-plugin
        - system:serviceaccount:kube-system:calico-kube-controllers

- name: cilium
  rules:
    - name: accounts
      users:
        - system:serviceaccount:kube-system:cilium
        - system:serviceaccount:kube-system:cilium-operator
        - system:serviceaccount:kube-system:cilium-envoy

- name: flannel
  rules:
    - name: namespaces
      namespaces: [kube-flannel]
    - name: accounts
      users: ["system:serviceaccount:kube-flannel:flannel"]

- name: kube-router
  rules:
    - name: accounts
      users: ["system:serviceaccount:kube-system:kube-router"]

- name: multus
  rules:
    - name: accounts
      users: ["system:serviceaccount:kube-system:multus"]

# OVN-Kubernetes as OpenShift runs it, with its network operator and Multus.
- name: ovn
  rules:
    - name: namespaces
      namespaces:
        - openshift-ovn-kubernetes
        - openshift-network-operator
        - openshift-network-node-identity
        - openshift-multus
    - name: accounts
      users:
        - system:serviceaccount:openshift-ovn-kubernetes:ovn-kubernetes-node
        - system:serviceaccount:openshift-ovn-kubernetes:ovn-kubernetes-control-plane
        - system:serviceaccount:openshift-network-operator:cluster-network-operator
        - system:serviceaccount:openshift-network-node-identity:network-node-identity
        - system:serviceaccount:openshift-multus:multus
        - system:serviceaccount:openshift-multus:multus-ancillary-tools
    - name: node-certificates
      users: ["system:ovn-node:*"]
    - name: multus-certificates
      groups: ["system:multus"]

- name: weave
  rules:
    - name: accounts
      users: ["system:serviceaccount:kube-system:weave-net"]
