# shellcheck shell=bash
# KubeEdge's own programs, with containerd and real containers on each edge.

kubeedge() {
  k apply -R -f "${KUBEEDGE_CRDS:?set it to the build/crds folder of that KubeEdge release}" >/dev/null
  leaf stream server-ca /CN=cloudcore-stream serverAuth IP:10.77.0.3,IP:192.168.1.100
}

# cloudcore HOST [true|false]: (re)starts it, with cloudStream on or off
cloudcore() {
  [[ -d $LAB/$1/root/etc/kubeedge ]] || private "$1" /etc/kubeedge /var/lib/kubeedge
  stop "$1" cloudcore KILL
  cat >"$LAB/$1/cloudcore.yaml" <<YAML
apiVersion: cloudcore.config.kubeedge.io/v1alpha1
kind: CloudCore
kubeAPIConfig: {kubeConfig: $KUBECONFIG}
modules:
  cloudHub: {advertiseAddress: [10.77.0.3], unixsocket: {enable: false}}
  iptablesManager: {enable: true, mode: external}
  cloudStream:
    enable: ${2:-false}
    streamPort: 10003
    tunnelPort: 10004
    tlsStreamCAFile: $PKI/client-ca.crt
    tlsStreamCertFile: $PKI/${STREAM_CERTIFICATE:-stream}.crt
    tlsStreamPrivateKeyFile: $PKI/${STREAM_CERTIFICATE:-stream}.key
YAML
  start "$1" cloudcore cloudcore --config "$LAB/$1/cloudcore.yaml"
  await 90 on "$1" sh -c 'ss -ltn | grep -q :10002'
}

# dnat HOST
dnat() {
  stop "$1" iptablesmanager KILL
  start "$1" iptablesmanager iptablesmanager --kubeconfig "$KUBECONFIG"
  await 30 on "$1" sh -c 'iptables -t nat -S TUNNEL-PORT | grep -q DNAT'
}

# edge NAME N NODE_IP: the node IP is reachable from nowhere else. NODE_NAME names the Node otherwise than the host.
edge() {
  host "$1" "$2"
  container_runtime "$1"
  ip -n "egt-$1" addr add "$3" dev lo
  echo "$3" >"$LAB/$1/node-ip"
  await 60 k -n kubeedge get secret tokensecret
  start_edge "$1"
  await 90 k wait --for=condition=Ready "node/${NODE_NAME:-$1}" --timeout=1s
}

# start_edge NAME [GATEWAY_HOST] [CERTIFICATE]: (re)starts edgecore. Its control link stays on $HUB.
start_edge() {
  local tunnel_certificate=${3:+", tlsTunnelCertFile: $PKI/$3.crt, tlsTunnelPrivateKeyFile: $PKI/$3.key"} version=v1alpha2 edged
  edged="tailoredKubeletConfig: {cgroupDriver: cgroupfs, cgroupsPerQOS: false, enforceNodeAllocatable: [none],
      containerLogMaxSize: 2Gi, imageGCHighThresholdPercent: 100, evictionHard: {memory.available: 1Mi}}"
  if has_old_edged; then
    version=v1alpha1
    edged="runtimeType: remote
    remoteRuntimeEndpoint: unix:///run/containerd/containerd.sock
    remoteImageEndpoint: unix:///run/containerd/containerd.sock
    cgroupsPerQOS: false
    imageGCHighThreshold: 100"
  fi
  cat >"$LAB/$1/edgecore.yaml" <<YAML
apiVersion: edgecore.config.kubeedge.io/$version
kind: EdgeCore
modules:
  edgeHub:
    token: $(k -n kubeedge get secret tokensecret -o 'jsonpath={.data.tokendata}' | base64 -d)
    httpServer: https://$(address_of "$HUB"):10002
    websocket: {enable: true, server: "$(address_of "$HUB"):10000"}
  edgeStream: {enable: ${EDGE_STREAM:-true}, server: "${TUNNEL_ADDRESS:-$(address_of "${2:-$HUB}"):10004}"$tunnel_certificate}
  eventBus: {enable: false}
  edged:
    hostnameOverride: "${NODE_NAME:-$1}"
    nodeIP: "$(cat "$LAB/$1/node-ip")"
    podSandboxImage: lab.invalid/busybox:1
    $edged
YAML
  stop "$1" edge KILL
  start "$1" edge env CHECK_EDGECORE_ENVIRONMENT=false edgecore --config "$LAB/$1/edgecore.yaml"
}

has_old_edged() { [[ $(edgecore --minconfig 2>/dev/null) == */v1alpha1* ]]; }
has_shared_identity() { [[ ${SHARED_IDENTITY:-} == true ]]; }

# pod NAME NODE
pod() {
  pod_manifest "$@" | k apply -f - >/dev/null
  PATIENCE=100 k wait --for=condition=Ready "pod/$1" --timeout=90s >/dev/null
}
