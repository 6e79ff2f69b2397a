tls:
  cert: /tls/tls.crt
  key: /tls/tls.key
  # To check against the live caBundle instead, use `webhookConfigs: [NAME]`, and let the pod's
  # account list and watch that configuration.
  caBundle: /tls/ca.crt
  names: [gmsa.gmsa.svc]
routes:
  - name: gmsa
    backend: {url: "https://127.0.0.1:8443", ca: /tls/ca.crt, serverName: gmsa.gmsa.svc}
# A sidecar sees no cluster. Name your CNI if it runs outside kube-system, as in [core, calico].
critical: {presets: [core, cni]}
