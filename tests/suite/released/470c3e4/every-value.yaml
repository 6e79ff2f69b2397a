# Every feature of the chart at once, with text that would break a careless template.
protect:
  - {name: hook, mode: inline, maxWait: 2s, ownNamespace: false, probe: {interval: 1s, path: /health}, clientSecretName: client}
  - {name: watched, mode: observe, critical: {presets: [core, platforms, eks], people: false, except: [{resources: [secrets]}]}}
releasing: [former]
apiServer: {host: 192.0.2.1, port: 443}
image: {repository: example.com/guard, tag: "1.10"}
imagePullSecrets: [{name: pull}]
routes:
  - name: pasted
    prefix: /pasted
    backend: {url: "https://hook.hooks.svc", ca: PASTED-CA, serverName: ""}
  - name: mounted
    prefix: /mounted
    backend: {url: "https://127.0.0.1:1", caSecret: {name: backend}, clientSecretName: client}
tls: {secretName: serving, names: [127.0.0.1], webhookConfigs: [mine], clientCa: PASTED-CA, clientNames: [apiserver]}
critical:
  presets: [core, calico]
  rules: [{name: storage, namespaces: [longhorn-system, "no", "123"]}]
overrides:
  - name: odd
    match: {users: ["system:serviceaccount:a:b"]}
    denial: "it said: \"{{ no }}\" # <&>\n- and more"
    expires: "2099-01-31T00:00:00Z"
limits: {maxBody: 8MiB, maxInFlight: 100000}
denialLoops: {threshold: 5, window: 30m}
rechecks: {enabled: false, maxBytes: 1MiB}
nodeSelector: {pool: "true"}
tolerations: [{key: dedicated, operator: Exists}]
podLabels: {team: "1"}
podAnnotations: {note: "a: b"}
serviceMonitor: {enabled: true, labels: {release: prometheus}, relabelings: [{targetLabel: cluster, replacement: a}], metricRelabelings: [{action: labeldrop, regex: pod}]}
prometheusRule: {enabled: true, labels: {release: prometheus}}
dashboard: {enabled: true}
record: {enabled: true, retention: 48h}
commonLabels: {fleet: "1", app.kubernetes.io/name: ignored}
commonAnnotations: {owner: "a: b"}
serviceAccount: {name: fleet-guard, annotations: {role: x}}
extraEnv: [{name: HTTPS_PROXY, value: "http://proxy:3128"}]
extraVolumes: [{name: extra, emptyDir: {}}]
extraVolumeMounts: [{name: extra, mountPath: /extra}]
topologySpreadConstraints: [{maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}]
networkPolicy: {enabled: true, metricsFrom: [{namespaceSelector: {matchLabels: {team: "1"}}}]}
discover: {enabled: true, mode: standby, exclude: ["vendor-x*"]}
witness: true
disengageAfter: 1m
wakeWorkloads: true
doctor: {enabled: true, interval: 5m}
