# No cluster: the nodes and the callers are listed here, and nothing is written to Kubernetes.
nodes:
  - name: edge-a
    addresses: [192.168.1.100]
  - name: edge-b
    addresses: [192.168.2.100, "fd00:2::100", edge-b.example.com]
issuer: {kind: ca, certFile: server-ca.crt, keyFile: server-ca.key}
clients:
  caFile: client-ca.crt
  # Common names. Each may do everything on every node.
  allowedSubjects: [system:apiserver]
  # Where callers are. Any other address is shown no node's certificate.
  addressRanges: [10.0.0.0/24]
tunnel:
  # KubeEdge's CA: /etc/kubeedge/ca/rootCA.crt on any edge.
  caFile: kubeedge-ca.crt
