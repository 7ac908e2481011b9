# shellcheck shell=bash
# Without KubeEdge's programs: the objects and rules that they would create, and the simulated edge.

kubeedge() {
  ca kubeedge-ca
  leaf cloudcore kubeedge-ca /CN=KubeEdge serverAuth IP:10.77.0.3
  local name
  for name in kubeedge-ca cloudcore; do
    openssl x509 -in "$PKI/$name.crt" -outform der -out "$PKI/$name.crt.der"
    openssl ec -in "$PKI/$name.key" -outform der -out "$PKI/$name.key.der" 2>/dev/null
  done
  k -n kubeedge create secret generic casecret --from-file={cadata="$PKI/kubeedge-ca.crt.der",cakeydata="$PKI/kubeedge-ca.key.der"}
  k -n kubeedge create secret generic cloudcoresecret --from-file={cloudcoredata="$PKI/cloudcore.crt.der",cloudcorekeydata="$PKI/cloudcore.key.der"}
  k -n kubeedge create configmap tunnelport
  k -n kubeedge annotate configmap tunnelport 'tunnelportrecord.kubeedge.io={"ipTunnelPort":{},"port":{}}'
} >/dev/null

# cloudcore HOST: a new address takes the next unused port
cloudcore() {
  local ip
  ip=$(address_of "$1")
  edit_record "(.ipTunnelPort[\"$ip\"] // (10351 + (.port | length))) as \$port | .ipTunnelPort[\"$ip\"] = \$port | .port[\"\(\$port)\"] = true"
}

# dnat HOST: iptables-manager's rules
dnat() {
  local chain
  { echo '*nat'
    echo ':TUNNEL-PORT - [0:0]'
    record | jq -r '.ipTunnelPort | to_entries[] | "-A TUNNEL-PORT -p tcp --dport \(.value) -j DNAT --to \(.key):10003"'
    for chain in OUTPUT PREROUTING; do
      on "$1" iptables -t nat -C "$chain" -j TUNNEL-PORT 2>/dev/null || echo "-A $chain -j TUNNEL-PORT"
    done
    echo COMMIT
  } | on "$1" iptables-restore --noflush
}

# edge NAME N NODE_IP
edge() {
  host "$1" "$2"
  leaf "$1" kubeedge-ca "/O=system:nodes/CN=system:node:${NODE_NAME:-$1}" clientAuth
  bare_edge "${NODE_NAME:-$1}" "$3"
  start_edge "$1"
}

# start_edge NAME [GATEWAY_HOST] [CERTIFICATE]
start_edge() {
  stop "$1" edge KILL
  [[ ${EDGE_STREAM:-true} == false ]] ||
    start "$1" edge "$BUILD/examples/simulated-edge" "${NODE_NAME:-$1}" "${TUNNEL_ADDRESS:-$(address_of "${2:-$HUB}"):10004}" "$PKI/${3:-$1}"
}

has_shared_identity() { false; }

# pod NAME NODE
pod() {
  pod_manifest "$@" | k apply -f - -o json | jq '.status.phase = "Running" | del(.metadata.resourceVersion)' |
    k replace --raw "/api/v1/namespaces/default/pods/$1/status" -f -
} >/dev/null
