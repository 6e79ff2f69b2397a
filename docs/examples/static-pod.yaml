# For /etc/kubernetes/manifests on each control-plane node. The kubelet starts it with no apiserver,
# so no webhook can block it. Its config and certificates are in /etc/kubernetes/webhook-guard, and
# user 65532 must be able to read them.
apiVersion: v1
kind: Pod
metadata:
  name: webhook-guard
  namespace: kube-system
  labels: {app.kubernetes.io/name: webhook-guard, tier: control-plane}
spec:
  hostNetwork: true
  dnsPolicy: Default
  priorityClassName: system-node-critical
  # The kubelet does not look up the class of a static pod.
  priority: 2000001000
  terminationGracePeriodSeconds: 35
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: webhook-guard
      # Name the repository that you pushed the image to, or load it into the node's image.
      image: webhook-guard:0.1.0
      args: [serve, --config, /etc/webhook-guard/config.yaml]
      env:
        # /status and /bypasses name users and objects. This keeps them off the node's port.
        - {name: WEBHOOK_GUARD_SOCKET, value: /var/run/webhook-guard/admin/socket}
      livenessProbe:
        httpGet: {host: 127.0.0.1, port: 10690, path: /livez}
        timeoutSeconds: 5
      readinessProbe:
        httpGet: {host: 127.0.0.1, port: 10690, path: /readyz}
      resources:
        requests: {cpu: 25m, memory: 64Mi}
        limits: {memory: 384Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: config, mountPath: /etc/webhook-guard, readOnly: true}
        - {name: socket, mountPath: /var/run/webhook-guard/admin}
  volumes:
    - name: socket
      emptyDir: {}
    - name: config
      hostPath: {path: /etc/kubernetes/webhook-guard, type: Directory}
