# Covers every webhook configuration that `protect` does not name, now and later. It is on where you
# set any of its keys, and where `protect`, `routes` and `releasing` are all empty.
#   enabled: true
#   mode: standby                # or split, or observe; for those that can deadlock. The rest are observed
#   exclude: ["vendor-x*"]
discover: {}

# Webhook configurations to protect. Each name covers the mutating and the validating one.
# A name turns discovery off, unless you also set one of its keys.
#   - name: windows-gmsa-webhook # a trailing * matches a prefix, and needs rights on all configurations
#     mode: standby              # or split, observe or inline
#     lifeline: true             # replaces the top-level `lifeline` for this webhook
#     maxWait: 3s                # bypasses a slower verdict; the default is the webhook's own timeout
#     ownNamespace: true         # whether the webhook's own namespace is critical, for it and for the others
#     critical: {people: false}  # replaces the top-level `critical` for this webhook
#     probe: {interval: 2s, path: /health}
#     clientSecretName: ""       # a TLS Secret, for a webhook that wants a client certificate
protect: []

# On standby, keep in place what the control plane needs for a cold start, so that the guard's own
# pods can come back past a dead webhook. The webhook's verdicts stand while it answers.
lifeline: true

# The rights to see whether the apiserver itself can call each webhook: witnesses, its metrics, Events
# and admission policies. Where null, they come with discovery, a pattern or any name on standby.
witness: null

# How long standby stays engaged after the last fault. 2m, where empty.
disengageAfter: ""

# In an outage, wake the critical DaemonSets and ReplicaSets that are backing off, as `rescue` does.
# It needs the right to patch all of them.
wakeWorkloads: false

# The record of outages and bypasses that `report` and `status --cluster` read, in two ConfigMaps.
# {enabled: true, retention: 720h}
record: {}

# Names that have left `protect`. The guard keeps its rights on them, so that it can release them.
# `helm upgrade` finds these in the cluster by itself; `helm template` and Argo CD cannot.
releasing: []

# service:      a Deployment behind a Service. Works on managed control planes.
# controlPlane: a DaemonSet beside each apiserver, reached on loopback. Needs no kube-proxy.
placement: service

# For placement=service. Use 1 on a one-node cluster: a node has one metrics port.
replicas: 2

image:
  # No image is published. Build one, and name here the repository that you pushed it to.
  repository: webhook-guard
  # The chart's appVersion, where empty.
  tag: ""
  # Wins over the tag.
  digest: ""
  # A node that has the image must not need a registry to restart the guard.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# How the guard reaches the apiserver. Where host is empty, placement=service uses the `kubernetes`
# Service, which needs kube-proxy, and placement=controlPlane uses its node's address.
apiServer:
  host: ""
  port: 6443

# Turn it off only where the platform forbids it. The guard then needs the CNI, so it cannot start,
# or be reached, on a cluster whose CNI a dead webhook keeps down. See docs/how-to/install.md.
hostNetwork: true

# Ports on the node. Pods of one release share them, so a second release needs ports of its own.
ports:
  webhook: 10643
  admin: 10690
# Use "::" on an IPv6 cluster. Under placement=controlPlane the webhook port is always on 127.0.0.1.
bindAddress: 0.0.0.0

# The plain proxy, for a clientConfig that you point at the guard yourself. Needs tls.secretName.
#   - name: gmsa
#     prefix: /gmsa
#     maxWait: 3s
#     sideEffects: None          # as the webhook's entry declares them
#     probe: {interval: 2s}
#     backend:
#       url: https://gmsa.gmsa.svc
#       serverName: ""           # the URL's host, where empty
#       ca: ""                   # PEM text; or
#       caSecret: {name: gmsa-ca, key: ca.crt}
#       clientSecretName: ""
routes: []

tls:
  # A Secret with tls.crt and tls.key. Where empty, the guard keeps a CA of its own.
  secretName: ""
  # PEM text of what the apiserver trusts. Beside `protect`, the default is the Secret's ca.crt.
  caBundle: ""
  # Names that the certificate must have.
  names: []
  # Configurations that point at `routes`; the guard checks itself against their live caBundle.
  webhookConfigs: []
  # PEM text of a CA. Callers must then present a certificate from it, for one of clientNames if given.
  clientCa: ""
  clientNames: []

# These five go into the guard's config file as they are. Keys left out keep the guard's defaults.
# A change to the first two reaches running pods in a minute or two; one to the others replaces the pods.
# {presets: [core, cni, platforms], rules: [{namespaces: [longhorn-system]}], except: [{resources: [secrets]}], people: true}
critical: {}
# [{name: …, match: {users: […]}, denial: Unauthorized, expires: "2027-01-31T18:00:00Z"}]; a bare date means its start, in UTC
overrides: []
# {maxBody: 48MiB, maxInFlight: 512}
limits: {}
# {threshold: 10, window: 1h}
denialLoops: {}
# {enabled: true, maxBytes: 16MiB}
rechecks: {}

# Whether the guard's namespace, and each webhook's, is critical. `default` never is.
ownNamespace: true

# Runs `doctor` inside the guard and exports its findings. Off, since it needs to read far more.
doctor:
  enabled: false
  interval: 10m

# How long a stopping pod goes on accepting, while callers move to its successor.
drainSeconds: 5
logLevel: info

resources:
  requests: {cpu: 25m, memory: 64Mi}
  # Bodies in flight are capped at 192 MiB, spare buffers at 32 MiB and rechecks at 16 MiB. Raise this with
  # limits.maxBody or rechecks.maxBytes. No CPU limit: throttling would add to every admission.
  limits: {memory: 384Mi}

# system-cluster-critical for placement=service and system-node-critical for controlPlane, where empty.
priorityClassName: ""
nodeSelector: {}
# Added to those that a node without a CNI needs.
tolerations: []
# With false, the pods have only the tolerations above.
defaultTolerations: true
# Replaces the chart's own, which spreads the replicas or selects the control plane.
affinity: {}
# A constraint with no labelSelector gets the guard's.
topologySpreadConstraints: []
# For every object, the pods included.
commonLabels: {}
commonAnnotations: {}
podLabels: {}
podAnnotations: {}
# Set runAsUser and runAsGroup to null where the platform assigns them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

extraEnv: []
extraVolumes: []
extraVolumeMounts: []

rbac:
  # Where false, grant what docs/rbac.yaml lists. There is then no uninstall hook: run `release --all` yourself.
  create: true
serviceAccount:
  create: true
  # The objects' name, where empty.
  name: ""
  annotations: {}

# Most CNIs apply it only under hostNetwork=false. It allows all egress, since webhooks can be anywhere.
networkPolicy:
  enabled: false
  # NetworkPolicy peers for each port. Anyone, where empty.
  webhookFrom: []
  metricsFrom: []

# For placement=service.
podDisruptionBudget:
  enabled: true

# These two need Prometheus Operator. `labels` must match what your Prometheus selects.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
  relabelings: []
  metricRelabelings: []
prometheusRule:
  enabled: false
  labels: {}
  # Added to every alert, and to single ones: {WebhookGuardWebhookDown: {severity: page}}. They win over its own.
  alertLabels: {}
  labelsByAlert: {}
  # Names of alerts to leave out.
  disabled: []
  # Where your copy of docs/runbook.md is served; each alert then has a runbook_url.
  runbookUrl: ""

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# The names of the objects, and the guard's cluster.name. From the release's name, where empty.
fullnameOverride: ""
