image:
  # Where you pushed the image, as in example.com/edgegate. Required.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# Secrets for pulling the image, as in [{name: registry}].
imagePullSecrets: []

# The gateway's settings file, as keys or as text (--set-file settings=edgegate.yaml).
# docs/settings.md lists every key, and the few whose defaults the chart changes.
settings:

# How many gateways run. Default: as many as cloudcore has at the time of the install or upgrade.
replicas:

# With true, each gateway runs on the host's network beside a cloudcore, so edges dial the address
# that they always did. With false, edges must dial the Service below.
hostNetwork: true

# The Service edgegate-tunnel, which exists only with hostNetwork: false.
service:
  # LoadBalancer, NodePort or ClusterIP.
  type: LoadBalancer
  # The port that edges dial.
  port: 10004
  # A fixed node port. Default: Kubernetes picks one.
  nodePort:
  # For your load balancer.
  annotations: {}

# The labels of cloudcore's pods. Default: those of its Deployment's selector.
cloudcoreLabels: {}

# Where the gateway keeps certificates and their keys, so that a rollout has none signed again.
state:
  # A folder on the node. `helm uninstall` removes the keys from it.
  hostPath: /var/lib/edgegate/chart
  # A PersistentVolumeClaim to use instead.
  existingClaim: ""

# The gateway's. docs/performance.md has figures for sizing.
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 1Gi}

# For the gateway, the approver and the hooks, in addition to cloudcore's own tolerations.
tolerations: []
# For the gateway, the approver and the hooks. They never run on an edge node.
nodeSelector: {}
# For the gateway's pods. Leave it below cloudcore's, which must never be preempted for it.
priorityClassName: ""
# For the gateway's pods.
podAnnotations: {}
# For the gateway's pods.
podLabels: {}

# Volumes for files that the settings name, such as a CA. The first hook mounts them too, to check them.
extraVolumes: []
# Where those volumes appear.
extraVolumeMounts: []

podDisruptionBudget:
  enabled: true
  # With 1, a single replica does not block a node's drain.
  maxUnavailable: 1

# The relay runs on cloud nodes. It sends connections for an edge node's kubelet port to the gateway.
relay:
  # auto, nftables, iptables or iptables-legacy.
  backend: auto
  # The port on each host that captured connections are redirected to.
  port: 10007
  # Also capture port 10250, where prometheus-operator scrapes.
  capture10250: false
  # With settings.reach, the CIDR ranges in which edges' and their pods' addresses are captured.
  # Default: the private ranges.
  reachRanges: []
  # With settings.reach, the CA that signs kubelets' serving certificates, as PEM text
  # (--set-file relay.reachCa=ca.crt). Default: the one that signs the API server's.
  reachCa: ""
  # More flags; see `edgegate relay --help`.
  extraArgs: []
  # It must run wherever kubelets are dialled from, which is usually the tainted control plane.
  tolerations:
    - operator: Exists
  # Narrows the cloud nodes that it runs on.
  nodeSelector: {}
  # None by default, so that it never preempts cloudcore.
  priorityClassName: ""
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    # Room for as many connections as it accepts.
    limits: {memory: 1536Mi}

# Approves the gateway's certificate requests under another account, so that the gateway cannot.
approver:
  enabled: false
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

# The Jobs that check the cluster first, prove the install last, and restore on uninstall.
hooks:
  # Checks to leave out, by the name that a refusal gives.
  skipChecks: []
  # Whether the install ends with a real request to an edge.
  verify: true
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
