# Lets administrators write the chart's cluster-wide RBAC past a dead webhook that covers it.
# It serves as `webhook-guard rescue NAME --config FILE` and as `helm install --values FILE`.
critical:
  rules:
    - name: administrators
      # `kubectl auth whoami` shows your groups.
      groups: ["system:masters", "kubeadm:cluster-admins"]
      resources:
        - clusterroles.rbac.authorization.k8s.io
        - clusterrolebindings.rbac.authorization.k8s.io
