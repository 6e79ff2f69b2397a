# /etc/kubernetes/webhook-guard/config.yaml, for static-pod.yaml. Point the webhook's clientConfig
# at https://127.0.0.1:10643/gmsa/PATH, with ca.crt as its caBundle.
listen: 127.0.0.1:10643
tls: {cert: tls.crt, key: tls.key, caBundle: ca.crt, names: [127.0.0.1]}
routes:
  - name: gmsa
    prefix: /gmsa
    # The Service's ClusterIP: a static pod has no cluster DNS.
    backend: {url: "https://10.96.0.20", ca: webhook-ca.crt, serverName: gmsa.gmsa.svc}
# A static route sees no cluster. Name your CNI if it runs outside kube-system, as in [core, calico].
critical: {presets: [core, cni]}
