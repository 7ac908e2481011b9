image:
  # Where the image is, as in example.com/edgegate. Default: where its release pushed it.
  repository: ""
  # Default: the release's own image, by its digest. The chart in a checkout needs both of these values.
  tag: ""
  pullPolicy: IfNotPresent

# Secrets for pulling the image, as in [{name: registry}].
imagePullSecrets: []

# The gateway's settings file, as keys or as text (--set-file settings=edgegate.yaml).
# docs/settings.md lists every key, and the few whose defaults the chart changes.
settings:

# How many gateways run. One serves any number of cloudcores.
replicas: 1

# The Service edgegate-tunnel, for edges or a load balancer that dial the gateway itself. Most clusters
# need none, because the relay steers the tunnels that edges open to cloudcore.
service:
  enabled: false
  # LoadBalancer, NodePort or ClusterIP.
  type: LoadBalancer
  # The port that edges dial.
  port: 10004
  # A fixed node port. Default: Kubernetes picks one.
  nodePort:
  # For your load balancer.
  annotations: {}

# Labels that pick out cloudcore's pods. Default: {kubeedge: cloudcore}.
cloudcoreLabels: {}

# Where the gateways keep certificates and their keys, so that a new pod has none signed again.
state:
  # The number of Secrets that all replicas share. Each holds about 1,000 certificates. You can raise it at any time.
  secrets: 16
  # A PersistentVolumeClaim to use in place of the Secrets.
  existingClaim: ""
  # A state folder on the gateway's node, whose certificates are copied into the Secrets. It is only read.
  hostPath: ""

# The gateway's. 10,000 scraped nodes take about 300 MiB; docs/performance.md has more on sizing.
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 1Gi}

# For the gateway, the approver and doctor. They always tolerate the control plane's taint.
tolerations: []
# For the gateway, the approver and doctor. They never run on an edge node.
nodeSelector: {}
# For the gateway and the approver. Leave it below cloudcore's, which must never be preempted for it.
priorityClassName: ""
# For the gateway's pods.
podAnnotations: {}
# For the gateway's pods.
podLabels: {}

# Volumes for files that the settings name, such as a CA.
extraVolumes: []
# Where those volumes appear.
extraVolumeMounts: []

podDisruptionBudget:
  enabled: true
  # With 1, a single replica does not block a node's drain.
  maxUnavailable: 1

# The relay runs on cloud nodes. It sends edges' tunnels, and connections for an edge node's kubelet port,
# to the gateway.
relay:
  # auto, nftables, iptables or iptables-legacy.
  backend: auto
  # The port on each host that captured connections are redirected to.
  port: 10007
  # With monitoring.serviceMonitor, the port on each host at which the relay serves its metrics.
  metricsPort: 10008
  # Also capture port 10250, where prometheus-operator scrapes.
  capture10250: true
  # With settings.reach, the CIDR ranges in which edges' and their pods' addresses are captured.
  # With none, nothing is captured. Leave out every range that the cloud uses.
  reachRanges: []
  # With settings.reach, the CA that signs kubelets' serving certificates, as PEM text
  # (--set-file relay.reachCa=ca.crt). Default: the one that signs the API server's.
  reachCa: ""
  # More flags; see `edgegate relay --help`.
  extraArgs: []
  # It must run beside cloudcore, and wherever kubelets are dialled from, such as the tainted control plane.
  tolerations:
    - operator: Exists
  # Narrows the cloud nodes that it runs on.
  nodeSelector: {}
  # None by default, so that it never preempts cloudcore.
  priorityClassName: ""
  resources:
    # 10,000 scraped nodes fit in this.
    requests: {cpu: 10m, memory: 64Mi}
    # Room for as many stalled connections as it accepts.
    limits: {memory: 1536Mi}

# Approves the gateway's certificate requests under another account, so that a stolen gateway token cannot get
# a certificate for the API server or a cloud node.
approver:
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

# The pod that `helm test` runs.
doctor:
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

monitoring:
  # For prometheus-operator. It opens the admin port, with TLS, to callers who may get nodes/metrics.
  serviceMonitor:
    enabled: false
    # So that your Prometheus selects it.
    labels: {}
    interval: 30s
    # Also scrape the metrics for each node, which are six series a node from each replica.
    nodeMetrics: true
    # The admin port's certificate is self-signed unless you set settings.tunnel.certFile.
    tlsConfig: {insecureSkipVerify: true}
  # The alert rules, as a PrometheusRule.
  rules:
    enabled: false
    # So that your Prometheus selects it.
    labels: {}
  # The Grafana dashboard, as a ConfigMap.
  dashboard:
    enabled: false
    # So that Grafana's sidecar finds it.
    labels: {grafana_dashboard: "1"}
