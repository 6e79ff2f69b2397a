# The identities and namespaces with which each platform starts a node, its network, DNS and volumes.
# In a cluster, `platforms` stands for those with any match under `detect`: a part of the server's
# version, an API group, or a ClusterRoleBinding. No tenant can write these. A namespace counts only
# where the platform reserves its name, or a ClusterRoleBinding names one of these accounts in it.
# `startsWith` lists the rules without which the platform's server exits as it starts.

- name: eks
  # Binding. Source: awsdocs/amazon-eks-user-guide latest/ug/troubleshooting/troubleshooting.adoc
  # Version. Second-hand: the docs of Terraform's kubectl provider
  detect: {versions: ["-eks-"], clusterRoleBindings: ["eks:node-manager"]}
  rules:
    # Kubelets' certificates must be approved and signed. Second-hand: role names in a published RBAC listing
    - name: certificates
      users: ["eks:certificate-controller"]
      resources:
        - certificatesigningrequests.certificates.k8s.io/approval
        - certificatesigningrequests.certificates.k8s.io/status
    # New nodes must lose their start taint, and dead ones must go. Second-hand: a published RBAC listing
    - name: cloud-controller
      users: ["eks:cloud-controller-manager"]
      resources: [nodes, nodes/status]
    # Managed node groups update their nodes.
    # Source: awsdocs/amazon-eks-user-guide latest/ug/troubleshooting/troubleshooting.adoc
    - name: node-groups
      users: ["eks:node-manager"]
      resources: [nodes]
      operations: [UPDATE]
    # Each node gets a CNINode and its network capacity.
    # Source: aws/amazon-vpc-resource-controller-k8s config/rbac/role.yaml, docs/troubleshooting.md
    - name: node-network
      users: ["eks:vpc-resource-controller"]
      resources: [nodes/status, cninodes.vpcresources.k8s.aws]

- name: gke
  # Version. Source: kubernetes/cloud-provider-gcp metis/Makefile
  detect: {versions: ["-gke."]}
  rules:
    # A joining kubelet asks for its certificate. Second-hand: a published list of a GKE cluster's users and roles
    - name: node-certificates
      users: [kubelet, kubelet-bootstrap, kubelet-nodepool-bootstrap]
      resources: [certificatesigningrequests.certificates.k8s.io]
      operations: [CREATE]
    # It approves and signs those, and labels nodes.
    # Second-hand: the same list and others' notes on GKE; signing is inferred
    - name: controller
      users: ["system:gcp-controller-manager"]
      resources:
        - nodes
        - certificatesigningrequests.certificates.k8s.io/approval
        - certificatesigningrequests.certificates.k8s.io/status
    # New nodes must lose their start taint.
    # Source: kubernetes/cloud-provider-gcp deploy/cloud-node-controller-role.yaml, deploy/cloud-node-controller-binding.yaml
    - name: cloud-controller
      users: ["system:cloud-controller-manager"]
      resources: [nodes, nodes/status]
    # The disk driver attaches volumes under a user of its own.
    # Second-hand: a published list of a GKE cluster's users and roles
    - name: volumes
      users: ["system:pdcsi-controller"]
      resources: [volumeattachments.storage.k8s.io, volumeattachments.storage.k8s.io/status, persistentvolumes]
      operations: [UPDATE]

- name: aks
  # First binding. Source: MicrosoftDocs/azure-aks-docs articles/aks/support-policies.md
  # Second binding. Second-hand: a published listing of an AKS cluster's bindings
  detect: {clusterRoleBindings: [aks-service-rolebinding, aks-cluster-admin-binding]}
  rules:
    # AKS asks for a joining kubelet's certificate.
    # Source: MicrosoftDocs/azure-aks-docs articles/aks/certificate-rotation.md
    - name: node-certificates
      users: [aksService]
      resources: [certificatesigningrequests.certificates.k8s.io]
      operations: [CREATE]
    # The control plane approves certificates, updates nodes and attaches disks.
    # Second-hand: inferred from AKS's audit policy, which calls this the control plane's default user
    - name: control-plane
      users: [aksService]
      resources:
        - nodes
        - nodes/status
        - certificatesigningrequests.certificates.k8s.io/approval
        - certificatesigningrequests.certificates.k8s.io/status
        - volumeattachments.storage.k8s.io
        - volumeattachments.storage.k8s.io/status
        - persistentvolumes
      operations: [UPDATE]

- name: openshift
  # Group. Source: openshift/cluster-machine-approver manifests/01-rbac.yaml
  # Binding. Source: openshift/cluster-dns-operator pkg/manifests/assets/dns/cluster-role-binding.yaml
  detect: {apiGroups: [config.openshift.io], clusterRoleBindings: [openshift-dns]}
  # A request for a project may not have this prefix. Second-hand: the apiserver's refusal, in published reports
  reserves: openshift-*
  rules:
    # The control plane, machines, DNS and volume drivers keep their pods and locks here.
    # Source: openshift/cluster-kube-apiserver-operator pkg/operator/operatorclient/interfaces.go, and that file
    # in the etcd, controller manager, scheduler, openshift-apiserver and service-ca operators. The rest are marked.
    - name: namespaces
      namespaces:
        - openshift-etcd
        - openshift-etcd-operator
        - openshift-kube-apiserver
        - openshift-kube-apiserver-operator
        - openshift-kube-controller-manager
        - openshift-kube-controller-manager-operator
        - openshift-kube-scheduler
        - openshift-kube-scheduler-operator
        - openshift-apiserver
        - openshift-service-ca
        - openshift-config-managed
        # Source: openshift/cluster-authentication-operator bindata/oauth-apiserver/ns.yaml
        - openshift-oauth-apiserver
        # Source: openshift/cluster-kube-controller-manager-operator bindata/assets/kube-controller-manager/csr_approver_clusterrolebinding.yaml
        - openshift-infra
        # Source: openshift/machine-config-operator manifests/machineconfigserver/csr-bootstrap-role-binding.yaml
        - openshift-machine-config-operator
        # Source: openshift/machine-api-operator install/0000_30_machine-api-operator_09_rbac.yaml
        - openshift-machine-api
        # Source: openshift/cluster-machine-approver manifests/01-rbac.yaml
        - openshift-cluster-machine-approver
        # Source: openshift/cluster-cloud-controller-manager-operator manifests/0000_26_cloud-controller-manager-operator_03_rbac_provider.yaml
        - openshift-cloud-controller-manager
        # Source: openshift/cluster-dns-operator pkg/manifests/assets/dns/namespace.yaml, manifests/0000_70_dns-operator_00-namespace.yaml
        - openshift-dns
        - openshift-dns-operator
        # Source: openshift/csi-operator README.md
        - openshift-cluster-csi-drivers
        # MicroShift stops its start if it cannot apply its router and its volume driver.
        # Source: openshift/microshift pkg/components/components.go, assets/components/openshift-router/namespace.yaml
        - openshift-ingress
        # Source: openshift/microshift assets/components/lvms/topolvm-openshift-storage_namespace.yaml
        - openshift-storage
    # A joining kubelet asks for its certificate.
    # Source: openshift/machine-config-operator manifests/machineconfigserver/csr-bootstrap-role-binding.yaml
    - name: node-certificates
      users: ["system:serviceaccount:openshift-machine-config-operator:node-bootstrapper"]
      resources: [certificatesigningrequests.certificates.k8s.io]
      operations: [CREATE]
    # The machine approver approves it. Source: openshift/cluster-machine-approver manifests/01-rbac.yaml
    - name: node-approval
      users: ["system:serviceaccount:openshift-cluster-machine-approver:machine-approver-sa"]
      resources: [certificatesigningrequests.certificates.k8s.io/approval]
    # Nodes must be configured, tied to their machines, and removed with them.
    # Source: openshift/machine-config-operator manifests/machineconfigcontroller/clusterrole.yaml
    # Source: openshift/machine-api-operator install/0000_30_machine-api-operator_09_rbac.yaml
    - name: machines
      users:
        - system:serviceaccount:openshift-machine-config-operator:machine-config-controller
        - system:serviceaccount:openshift-machine-api:machine-api-controllers
      resources: [nodes]
      operations: [UPDATE, DELETE]
    # This account lifts the start taint on Azure; other clouds use accounts in kube-system.
    # Source: openshift/cluster-cloud-controller-manager-operator manifests/0000_26_cloud-controller-manager-operator_03_rbac_provider.yaml
    - name: cloud-nodes
      users: ["system:serviceaccount:openshift-cloud-controller-manager:cloud-node-manager"]
      resources: [nodes, nodes/status]
      operations: [UPDATE]
    # OpenShift's own apiservers must check their callers, or nobody can log in.
    # Source: openshift/cluster-openshift-apiserver-operator bindata/v3.11.0/openshift-apiserver/apiserver-clusterrolebinding.yaml
    # Source: openshift/cluster-authentication-operator bindata/oauth-apiserver/apiserver-clusterrolebinding.yaml
    - name: apiservers
      users:
        - system:serviceaccount:openshift-apiserver:openshift-apiserver-sa
        - system:serviceaccount:openshift-oauth-apiserver:oauth-apiserver-sa
      resources: [tokenreviews.authentication.k8s.io, subjectaccessreviews.authorization.k8s.io]
    # The bundled drivers attach volumes.
    # Source: openshift/csi-operator assets/overlays/*/generated/standalone/main_attacher_binding.yaml
    - name: volumes
      users:
        - system:serviceaccount:openshift-cluster-csi-drivers:aws-ebs-csi-driver-controller-sa
        - system:serviceaccount:openshift-cluster-csi-drivers:azure-disk-csi-driver-controller-sa
        - system:serviceaccount:openshift-cluster-csi-drivers:azure-file-csi-driver-controller-sa
        - system:serviceaccount:openshift-cluster-csi-drivers:gcp-pd-csi-driver-controller-sa
        - system:serviceaccount:openshift-cluster-csi-drivers:openstack-cinder-csi-driver-controller-sa
        # Second-hand: a published listing of an OpenShift cluster's accounts
        - system:serviceaccount:openshift-cluster-csi-drivers:vmware-vsphere-csi-driver-controller-sa
      resources: [volumeattachments.storage.k8s.io, volumeattachments.storage.k8s.io/status, persistentvolumes]
      operations: [UPDATE]

- name: k3s
  # Version. Source: k3s-io/k3s scripts/version.sh
  # Binding. Source: k3s-io/k3s manifests/ccm.yaml
  detect: {versions: ["+k3s"], clusterRoleBindings: [k3s-cloud-controller-manager]}
  startsWith: [load-balancer, supervisor]
  rules:
    # New nodes must lose their start taint. Source: k3s-io/k3s manifests/ccm.yaml
    - name: cloud-controller
      users: [k3s-cloud-controller-manager]
      resources: [nodes, nodes/status]
    # The server stops if it cannot make its load balancer's namespace and account.
    # Source: k3s-io/k3s pkg/cloudprovider/servicelb.go
    - name: load-balancer
      users: [k3s-cloud-controller-manager]
      resources: [namespaces, serviceaccounts]
      operations: [CREATE]
    # A starting server writes its CRDs, waits on access reviews and labels its node.
    # Source: k3s-io/k3s pkg/server/context.go, pkg/server/server.go
    # Second-hand: the user's name, in published logs; the reviews, in copies of k3s's code
    - name: supervisor
      users: ["system:k3s-supervisor"]
      resources:
        - nodes
        - nodes/status
        - customresourcedefinitions.apiextensions.k8s.io
        - subjectaccessreviews.authorization.k8s.io
      operations: [CREATE, UPDATE]
    # The built-in Flannel checks its rights, then annotates its node. Second-hand: a copy of k3s's Flannel setup
    - name: flannel
      users: ["system:k3s-controller"]
      resources: [nodes/status, selfsubjectaccessreviews.authorization.k8s.io]

- name: rke2
  # Version. Source: rancher/rke2 README.md
  # Bindings. Source: rancher/rke2 pkg/rke2/clusterrole_bootstrap.go
  detect: {versions: ["+rke2"], clusterRoleBindings: [rke2-cloud-controller-manager, "system:rke2-controller"]}
  startsWith: [load-balancer, supervisor, default-account, system-namespaces, network-policies]
  rules:
    # New nodes must lose their start taint. Source: rancher/rke2 pkg/rke2/clusterrole_bootstrap.go
    - name: cloud-controller
      users: [rke2-cloud-controller-manager]
      resources: [nodes, nodes/status]
    # The load balancer is k3s's, and needs its namespace and account.
    # Source: rancher/rke2 pkg/rke2/clusterrole_bootstrap.go
    - name: load-balancer
      users: [rke2-cloud-controller-manager]
      resources: [namespaces, serviceaccounts]
      operations: [CREATE]
    # A server starts as k3s's does, and stops if it cannot bring its roles up to date.
    # Source: rancher/rke2 pkg/rke2/clusterrole.go
    # Second-hand: the user's name, in published logs
    - name: supervisor
      users: ["system:rke2-supervisor"]
      resources:
        - nodes
        - nodes/status
        - customresourcedefinitions.apiextensions.k8s.io
        - subjectaccessreviews.authorization.k8s.io
        - clusterroles.rbac.authorization.k8s.io
      operations: [CREATE, UPDATE]
    # With the CIS profile, each start updates the default account, and stops if that fails.
    # Source: rancher/rke2 pkg/rke2/serviceaccount.go
    - name: default-account
      namespaces: [default]
      users: ["system:rke2-supervisor"]
      resources: [serviceaccounts]
      operations: [UPDATE]
    # With that profile it also gives its namespaces network policies and annotates them, or stops.
    # Source: rancher/rke2 pkg/rke2/np.go
    - name: system-namespaces
      users: ["system:rke2-supervisor"]
      resources: [namespaces]
      operations: [UPDATE]
    # Source: rancher/rke2 pkg/rke2/np.go
    - name: network-policies
      namespaces: [default, kube-public, kube-system]
      users: ["system:rke2-supervisor"]
      resources: [networkpolicies.networking.k8s.io]

- name: karpenter
  # Source: aws/karpenter-provider-aws charts/karpenter/templates/clusterrole-core.yaml
  detect: {apiGroups: [karpenter.sh]}
  rules:
    # A new node needs a claim, a pool and a class that are ready, and its start taint lifted.
    # Source: aws/karpenter-provider-aws charts/karpenter/templates/clusterrole-core.yaml, charts/karpenter/templates/clusterrole.yaml
    # Source: Azure/karpenter-provider-azure charts/karpenter/templates/clusterrole.yaml, README.md
    - name: node-claims
      users:
        - system:serviceaccount:kube-system:karpenter
        - system:serviceaccount:kube-system:karpenter-sa
        - system:serviceaccount:karpenter:karpenter
      resources:
        - nodes
        - nodeclaims.karpenter.sh
        - nodeclaims.karpenter.sh/status
        - nodepools.karpenter.sh
        - nodepools.karpenter.sh/status
        - ec2nodeclasses.karpenter.k8s.aws
        - ec2nodeclasses.karpenter.k8s.aws/status
        - aksnodeclasses.karpenter.azure.com
        - aksnodeclasses.karpenter.azure.com/status

- name: csi
  # Source: kubernetes-sigs/aws-ebs-csi-driver deploy/kubernetes/base/clusterrolebinding-attacher.yaml
  # Source: kubernetes-sigs/azuredisk-csi-driver deploy/rbac-csi-azuredisk-controller.yaml
  # Source: kubernetes/cloud-provider-openstack manifests/cinder-csi-plugin/cinder-csi-controllerplugin-rbac.yaml
  detect:
    clusterRoleBindings:
      - ebs-csi-attacher-binding
      - azuredisk-csi-attacher-binding
      - csi-attacher-binding
      - csi-gce-pd-controller-attacher-binding
      - vsphere-csi-controller-binding
  rules:
    # Drivers must attach volumes. Making one is left out, since any tenant can ask for that.
    # Source: kubernetes-sigs/aws-ebs-csi-driver deploy/kubernetes/base/clusterrole-attacher.yaml
    # Source: kubernetes-sigs/gcp-compute-persistent-disk-csi-driver deploy/kubernetes/base/controller
    # Source: kubernetes-sigs/vsphere-csi-driver manifests/vanilla/vsphere-csi-driver.yaml
    - name: attachers
      users:
        - system:serviceaccount:kube-system:*
        - system:serviceaccount:gce-pd-csi-driver:csi-gce-pd-controller-sa
        - system:serviceaccount:vmware-system-csi:vsphere-csi-controller
      resources: [volumeattachments.storage.k8s.io, volumeattachments.storage.k8s.io/status, persistentvolumes]
      operations: [UPDATE]
