# What administrators need for Helm and for `status`, past a dead webhook that covers everything.
# It serves as `webhook-guard rescue NAME --config FILE` and as `helm install --values FILE`.
critical:
  rules:
    - name: administrators
      # `kubectl auth whoami` shows your groups.
      groups: &administrators ["system:masters", "kubeadm:cluster-admins"]
      resources:
        - clusterroles.rbac.authorization.k8s.io
        - clusterrolebindings.rbac.authorization.k8s.io
    - name: administrators-exec
      groups: *administrators
      namespaces: [kube-system]
      resources: [pods/exec]
      operations: [CONNECT]
