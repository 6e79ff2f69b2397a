# Like any CNI's agent, it makes its node Ready by writing the node's CNI config.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: cni-agent}
spec:
  selector:
    matchLabels: {app: cni-agent}
  template:
    metadata:
      labels: {app: cni-agent}
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 1
      tolerations: [{operator: Exists}]
      containers:
        - name: agent
          image: toolbox:1
          command:
            - sh
            - -ec
            - |
              cat >/net.d/10-lab.conflist <<END
              {"cniVersion": "1.0.0", "name": "lab", "plugins": [{
                "type": "bridge", "isDefaultGateway": true,
                "ipam": {"type": "host-local", "subnet": "10.244.${NODE#node-}.0/24"}}]}
              END
              exec sleep 86400
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          volumeMounts:
            - {name: config, mountPath: /net.d}
      volumes:
        - {name: config, hostPath: {path: /var/lib/cni/net.d}}
