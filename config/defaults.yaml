# Every setting, at its default. docs/settings.md explains each.
# With no file at all, edgegate uses exactly these.
# Relative paths start from this file's folder.

# kubeconfig: FILE              # default: the pod's service account
# nodes: [{name: NAME, addresses: [ADDRESS]}]   # in place of a cluster; see static.yaml
# stateDir: /var/lib/edgegate
# spoolDir: DIR                 # default: stateDir if that is set, else the temporary folder
# sharedAddressPorts: RANGE     # default: none, or 10400-19999 with cluster.steered

cluster:
  namespace: kubeedge
  # cloudcoreNamespace: NAME    # default: the same
  # kubeletPort: 10351          # default: this host's entry in the tunnelport record
  # advertiseAddress: 10.0.0.3
  # gatewayService: edgegate    # default: gateways are found in the tunnelport record
  # accessConfigMap: NAME       # default: the rules are under access in this file
  steered: false
  # cloudcoreConfigFile: FILE   # default: cloudcore's ConfigMap

issuer:
  kind: csr
  signerName: kubernetes.io/kubelet-serving
  approve: internal
  # certFile: FILE              # with kind: ca
  # keyFile: FILE
  # lifetime: 30d               # 24h with kind: ca

certificates:
  # fleet: true                 # false with cluster.steered
  addressRanges: []
  secrets: 0                    # the chart sets it from state.secrets

clients:
  reviewEachNode: true
  addressRanges: []
  relayRanges: []
  allowedSubjects: []           # only beside nodes
  # caFile: FILE                # default: the client CA that the cluster publishes

tunnel:
  allowSharedIdentity: false
  selfSigned: false
  # caFile: FILE                # default: the Secret casecret
  # certFile: FILE              # default: the Secret cloudcoresecret
  # keyFile: FILE

edge:
  # port: 10350
  portByNode: {}
  enableLogs: false
  enableConfigz: false

reach:
  nodePorts: []
  pods: false

access: []                      # as in [{name: plant, labels: {site: plant}, allow: [logs, metrics]}]

listen:
  kubelet: "[::]:10003"
  tunnel: "[::]:10004"
  admin: 127.0.0.1:10005
  health: "[::]:10006"

log:
  format: text
  level: info

audit:
  enabled: true
  execArguments: false
  starts: true
  summaries: true
  # file: FILE                  # default: standard output

limits:
  handshake: 10s
  requestHead: 10s
  idle: 90s
  requestHeadSize: 512KiB
  firstByte: 30s
  redialWait: 8s
  logResume: 1m
  tunnelSilence: 25s
  callerSilence: 10m
  tunnelMessage: 1MiB
  streamsPerNode: 256
  reachStreamsPerNode: 256
  streamBuffer: 256KiB
  spoolPerStream: 1GiB
  spoolTotal: 4GiB
  fleetAddresses: 8000
  unauthenticatedConnections: 1024
  connections: 16384
  reachConnections: 16384
  drain: 25s
