# Every key of the config file.
listen: 127.0.0.1:10643
admin: 127.0.0.1:10690
reusePort: true
drainDelay: 2s
tls:
  cert: tls.crt
  key: tls.key
  caBundle: ca.crt
  names: [guard.example]
  webhookConfigs: [mine]
  clientCa: clients.crt
  clientNames: [apiserver]
routes:
  - name: gmsa
    prefix: /gmsa
    maxWait: 2s
    sideEffects: NoneOnDryRun
    backend: {url: "https://127.0.0.1:8443/base", ca: ca.crt, serverName: gmsa.gmsa.svc, clientCert: c.crt, clientKey: c.key}
    probe: {interval: 1s, path: /health}
critical:
  presets: [core, cni, platforms]
  people: false
  except: [{resources: [secrets]}]
  rules:
    - {name: storage, namespaces: [longhorn-*], users: [ann], groups: [dev], resources: [pods], operations: [CREATE]}
overrides:
  - {name: o, routes: [gmsa], match: {users: [ann]}, denial: Unauthorized, expires: "2030-01-31T00:00:00Z"}
limits: {maxBody: 8MiB, maxInFlight: 100}
denialLoops: {threshold: 5, window: 30m}
rechecks: {enabled: false, maxBytes: 1MiB}
doctor: {interval: 5m, timeout: 3s, expiryWindow: 24h}
cluster:
  name: second
  namespace: guard
  advertise: {service: guard, port: 8443}
  ownNamespace: false
  caValidity: 720h
  disengageAfter: 1m
  wakeWorkloads: true
  record: {enabled: true, retention: 48h}
  discover: {mode: standby, exclude: ["vendor-x*"]}
  protect:
    - {name: a, mode: observe}
    - {name: b, mode: split}
    - {name: c, mode: inline, maxWait: 2s, ownNamespace: true, probe: {interval: 1s, path: /health}, clientCert: c.crt, clientKey: c.key}
    - {name: "d*", mode: standby, critical: {presets: [core]}}
