# Like Calico's operator: it runs on the host's network, and keeps the CNI's namespace and agent in place.
apiVersion: v1
kind: Namespace
metadata: {name: tigera-operator}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: tigera-operator, namespace: tigera-operator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: tigera-operator}
roleRef: {kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: tigera-operator, namespace: tigera-operator}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: tigera-operator, namespace: tigera-operator}
spec:
  # The test starts it once the webhook is in its way.
  replicas: 0
  selector:
    matchLabels: {app: operator}
  template:
    metadata:
      labels: {app: operator}
    spec:
      serviceAccountName: tigera-operator
      hostNetwork: true
      tolerations: [{operator: Exists}]
      containers:
        - name: operator
          image: toolbox:1
          command:
            - sh
            - -c
            - |
              while sleep 2; do
                /operator/kubectl -n calico-system get daemonset cni-agent && continue
                /operator/kubectl create namespace calico-system
                /operator/kubectl create clusterrolebinding calico-node --clusterrole system:node --serviceaccount calico-system:calico-node
                /operator/kubectl -n calico-system create --validate=false -f /operator/cni.yaml
              done
          volumeMounts:
            - {name: operator, mountPath: /operator}
            # kubectl needs the dynamic loader.
            - {name: lib, mountPath: /lib, readOnly: true}
            - {name: lib64, mountPath: /lib64, readOnly: true}
      volumes:
        - {name: operator, hostPath: {path: /etc/kubernetes/operator}}
        - {name: lib, hostPath: {path: /lib}}
        - {name: lib64, hostPath: {path: /lib64}}
