image:
  # Where the image is, as in example.com/edgegate. Default: where its release pushed it.
  repository: ""
  # Default: the release's own image, by its digest. The chart in a checkout needs both of these values.
  tag: ""
  pullPolicy: IfNotPresent

# Secrets for pulling the image, as in [{name: registry}].
imagePullSecrets: []

# The gateway's settings file, as keys or as text (--set-file settings=edgegate.yaml).
# Helm cannot merge --set settings.KEY into text, so change that file and pass it again.
# The settings are kept in an annotation on the gateway's pod, so they may take up to 256 KiB.
# docs/settings.md lists every key, and the few whose defaults the chart changes.
settings:

# Who gets the chart's roles for people, as in [{kind: Group, name: on-call}]. docs/fleet.md describes them.
roles:
  # They may run `nodes`, `streams` and `doctor`.
  readers: []
  # They may also end streams.
  operators: []

# How many gateways run. They share the tunnels, and one serves any number of cloudcores.
replicas: 1

# The Service edgegate-tunnel, for edges or a load balancer that dial the gateway itself. Most clusters
# need none, because the relay steers the tunnels that edges open to cloudcore.
service:
  enabled: false
  # LoadBalancer, NodePort or ClusterIP.
  type: LoadBalancer
  # The port that edges dial. On k3s and RKE2, a LoadBalancer needs another than cloudcore's 10000 to 10004.
  port: 10004
  # A fixed node port. Default: Kubernetes picks one.
  nodePort:
  # For your load balancer.
  annotations: {}

# Labels that pick out cloudcore's pods. Default: {kubeedge: cloudcore}.
cloudcoreLabels: {}
# Where cloudcore runs, if that is not this release's namespace. Install the chart in kubeedge all the same,
# since cloudcore keeps its Secrets there.
cloudcoreNamespace: ""

# Policies that admit what the chart's pods need, so that they work where traffic is denied by default.
networkPolicy:
  enabled: true
  # The ports of the Service kubernetes and of the API server behind it.
  apiServerPorts: [443, 6443, 8443, 16443]
  # The gateway and doctor dial these, to check that cloudStream cannot be reached.
  cloudStreamPorts: {kubelet: 10003, tunnel: 10004}
  # The CIDR ranges from which cloud nodes and the API server dial pods. On an overlay network these include
  # addresses in the pods' own range. Default: anywhere, since no policy can select hosts in another way.
  hostRanges: []

# Where the gateways keep certificates and their keys, so that a new pod has none signed again.
# The chart makes the Secrets empty and never touches their data, so they outlive an upgrade or a rollback.
state:
  # The number of Secrets that all replicas share. Each holds about 1,000 certificates. You can raise it at any time.
  secrets: 16
  # A PersistentVolumeClaim to use in place of the Secrets.
  existingClaim: ""

# The gateway's. 10,000 scraped nodes take up to 650 MiB; docs/operations.md has more on sizing.
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 2Gi}

# For every pod but the relay's. They always tolerate the control plane's taint.
tolerations: []
# For every pod but the relay's. They never run on an edge node.
nodeSelector: {}
# For the Deployments. Leave it below cloudcore's, which must never be preempted for it.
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
  # The port that the relay listens on. No firewall needs to open it.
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
  # A kubelet that is short of disk or memory evicts any pod of a lower class, and the rules would stay without it.
  priorityClassName: system-node-critical
  resources:
    # At that priority, any request could have cloudcore preempted on a full node.
    requests: {cpu: "0", memory: "0"}
    # Room for as many stalled connections as it accepts.
    limits: {memory: 1536Mi}

# Approves the gateway's certificate requests under another account, so that a stolen gateway token cannot get
# a certificate for the API server or a cloud node.
approver:
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

# The pod that has the relays take the edges over from cloudStream, once a trial has worked. It then idles.
takeover:
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

# The pod that `helm test` runs, and the one that cleans up after an uninstall.
doctor:
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

monitoring:
  # For prometheus-operator. It scrapes the admin port, with TLS, and must be allowed to get nodes/metrics.
  serviceMonitor:
    enabled: false
    # So that your Prometheus selects it.
    labels: {}
    interval: 30s
    # Also scrape the metrics for each node, which are six series a node from each replica.
    # The alert EdgegateLinksFlapping and the dashboard's panels for nodes need them.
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
