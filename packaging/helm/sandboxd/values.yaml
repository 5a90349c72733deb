image:
  # Where you have pushed what `make image` builds.
  repository: localhost/sandboxd
  # Empty, it is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The nodes need KVM, systemd and cgroup v2. The scheduler cannot see sandboxes, so taint them too.
nodeSelector:
  sandboxd/enabled: "true"
tolerations:
  - key: sandboxd/dedicated
    operator: Exists
affinity: {}

# The keys of sandboxd.toml, as YAML. `labsweep apply --helm` prints some. A change replaces the pods.
config: {}

# On each node, the folder `kubernetes` is made in it. It must allow device nodes and programs. XFS is best.
storePath: /var/lib/sandboxd

# Each node fetches it once.
firecracker:
  # Empty, it is the release that `sandboxctl setup` takes.
  version: ""
  # A mirror's URL, or a folder in the image, in place of upstream.
  from: ""
  # For a release that sandboxd has no checksum of.
  sha256: ""

tokens:
  # A Secret with the key `admin`, and optionally `sandboxes`, `run_code` and `docker`. Empty, the chart makes one.
  existingSecret: ""

tls:
  # A Secret with tls.crt and tls.key turns the API to HTTPS.
  secretName: ""
  # Whether it also has the ca.crt that signed them, as cert-manager's do. Else the system's CAs apply.
  hasCA: true

# A Secret of the type kubernetes.io/dockerconfigjson, for the images that templates are built from.
registrySecret: ""

# The daemons listen on their nodes' own network. An IPv6 cluster needs "[::]".
address: 0.0.0.0
port: 7070
service:
  type: ClusterIP
  annotations: {}

fleet:
  # Any daemon then serves for all.
  enabled: true
  clusterDomain: cluster.local

autoscalers:
  # Keep Cluster Autoscaler and Karpenter off a node while it has leases, and for this long after.
  hold: true
  releaseAfter: 5m

monitoring:
  # The first two need the Prometheus Operator, and the third Grafana's sidecar.
  serviceMonitor: false
  alerts: false
  dashboard: false
  # For all three, as your Prometheus selects them.
  labels: {}

# The daemon's and the probes' own. Sandboxes run outside the pod.
resources:
  requests:
    cpu: "1"
    memory: 1Gi
priorityClassName: system-node-critical
maxUnavailable: 1
# Of each probe of the pod.
probeTimeoutSeconds: 10
# How long `helm uninstall` waits for the nodes to be cleaned.
uninstallTimeout: 4m
podAnnotations: {}
# Such as HTTPS_PROXY.
env: {}
