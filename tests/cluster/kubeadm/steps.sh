# shellcheck shell=bash
# What the scenarios do to the cluster, and how they look at it.

CHART=$REPO/deploy/chart
IMAGE_VALUES=(--set "image.repository=$IMAGE" --set image.tag=1)

# chart install|upgrade [HELM_FLAG...]
chart() {
  local values=("${IMAGE_VALUES[@]}")
  ! has_shared_identity || values+=(--set settings.tunnel.allowSharedIdentity=true)
  [[ $1 == install ]] || values+=(--install)
  h "$1" edgegate "$CHART" "${values[@]}" "${@:2}" && settled
}
settled() {
  rolled_out deployment/edgegate && rolled_out deployment/edgegate-takeover && rolled_out daemonset/edgegate-host-relay &&
    rolled_out deployment/edgegate-csr-approver &&
    await 60 pods_stopping 0
}
# pods_stopping COUNT: that many of edgegate's pods are being deleted
pods_stopping() {
  cloud get pods -l app.kubernetes.io/name=edgegate -o json | jq -e "[.items[].metadata.deletionTimestamp // empty] | length == $1"
}
uninstall() { h uninstall edgegate && gone; }
gone() { await 60 has_no_pod 'edgegate-[a-z0-9]+-'; }
has_no_pod() { cloud get pods >"$LAB/pods" && ! grep -E "$1" "$LAB/pods"; }

# upgrade_cloudcore [HELM_FLAG...]: as an operator would, which puts the chart's own ConfigMap back
upgrade_cloudcore() {
  local flags=(--reuse-values)
  ! is_helm_4 || flags+=(--force-conflicts)
  h upgrade cloudcore "$CLOUDCORE_CHART" "${flags[@]}" "$@" >/dev/null
}

cloudcore_pod() { cloud get pods -l kubeedge=cloudcore -o json | jq -er ".items | map(select(.metadata.deletionTimestamp == null)) | last | $1"; }
gateway_pods() { cloud get pods -l app.kubernetes.io/component=gateway -o name; }

# process_of LABEL: the host and the process id of the first pod with that label
process_of() {
  local host container
  read -r host container < <(k get pods -A -l "$1" -o json | jq -r '[.items[] | select(.metadata.deletionTimestamp == null)][0]
    | "\(.spec.nodeName) \(.status.containerStatuses[0].containerID | sub(".*//"; ""))"')
  echo "$host $(on "$host" ctr -n k8s.io task ls | awk -v id="$container" '$1 == id { print $2 }')"
}
metric() {
  local host process
  read -r host process < <(process_of app.kubernetes.io/component=gateway)
  on "$host" nsenter -n -t "$process" curl -fsS http://127.0.0.1:10005/metrics | awk -v name="edgegate_$1" '$1 == name { print $2 }'
}

# signal_relay HOST SIGNAL
signal_relay() {
  local container
  container=$(cloud get pods -l app.kubernetes.io/component=relay --field-selector "spec.nodeName=$1" -o 'jsonpath={.items[0].status.containerStatuses[0].containerID}')
  on "$1" ctr -n k8s.io task kill --signal "$2" "${container#*//}"
}

# The edge's end of its connection to cloudcore, which changes whenever that breaks.
control_link() { on edge-a ss -Htn state established dport = :10000 | awk '{ print $3 }' | grep .; }
has_control_link() { await 90 control_link; }

# A new pod also starts the kubelet's restart back-off afresh.
replace_cloudcore() {
  PATIENCE=60 cloud delete pods -l kubeedge=cloudcore >/dev/null
  await 90 cloudcore_pod '.status.containerStatuses | all(.state.running)'
  has_control_link
}

has_one_cloudcore() { (($(cloud get pods -l kubeedge=cloudcore -o name | wc -l) == 1)); }

# move_cloudcore pod|host: on the pod network, an external IP of its Service plays the load balancer
move_cloudcore() {
  local addresses=null on_host=true
  [[ $1 == host ]] || addresses="[\"$(address_of "$HUB")\"]" on_host=false
  cloud patch service cloudcore --type merge -p "{\"spec\":{\"externalIPs\":$addresses}}" >/dev/null
  upgrade_cloudcore --set "cloudCore.hostNetWork=$on_host"
  rolled_out deployment/cloudcore
  await 90 has_one_cloudcore
  start_edge edge-a
  has_control_link
}

# Everything of cloudcore's that must not notice edgegate: its objects, its process, and the edge's control link.
cloudcore_state() {
  cloud get deployment/cloudcore configmap/cloudcore service/cloudcore -o 'jsonpath={.items[*].metadata.resourceVersion}' &&
    cloudcore_pod '[.metadata.resourceVersion, .status.containerStatuses[].containerID] | tostring' && control_link
}
tunnels_at_cloud_stream() { cloud logs deployment/cloudcore | awk '/get a new tunnel agent/ { count++ } END { print count + 0 }'; }
has_more_tunnels_than() { (($(tunnels_at_cloud_stream) > $1)); }

# Whether the edge's tunnel is at cloudStream. A relay's socket has the same port, so this goes by its owner.
is_at_cloud_stream() { on "$HUB" ss -Htnp state established sport = :10004 dst "$(tunnel_of "$1")" | grep -E 'cloudcore|socat'; }
tunnel_of() { on "$1" ss -Htn state established dport = :10004 | awk '{ print $3 }' | grep .; }
# Makes logs work with cloudStream alone. KubeEdge's chart keeps iptables-manager off the control plane.
with_stock_logs() {
  [[ -z ${KUBEEDGE_BIN:-} ]] || cloud patch daemonset cloud-iptables-manager -p 'spec: {template: {spec: {tolerations: [{operator: Exists}]}}}'
}
without_stock_logs() {
  [[ -n ${KUBEEDGE_BIN:-} ]] || return 0
  cloud patch daemonset cloud-iptables-manager -p 'spec: {template: {spec: {tolerations: null}}}'
  await 60 not eval 'cloud get pods -o wide | grep "iptables-manager.* cp "'
  on cp sh -c 'iptables-legacy -t nat -F TUNNEL-PORT || true'
}
has_taken_over() { cloud get configmap edgegate-takeover -o 'jsonpath={.data.record}' | jq -e .takenOver; }

# Every address of cloudStream's that the cluster knows.
cloud_stream_addresses() {
  cloud get service cloudcore -o json | jq -r --argjson pod "$(cloudcore_pod '.status.podIPs | map(.ip)')" '.spec
    | [.clusterIPs[], .externalIPs[]?] as $ips | .ports[] | select(.port == 10003 or .port == 10004)
    | (($ips + $pod)[] as $ip | [$ip, .port]), (select(.nodePort) | ("10.77.0.2", "10.77.0.3") as $ip | [$ip, .nodePort])
    | if .[0] | contains(":") then "[\(.[0])]:\(.[1])" else "\(.[0]):\(.[1])" end' | sort -u
}

# who_answers_everywhere [ADDRESS_PATTERN]: at each of those addresses, to both hosts and to the visitor
who_answers_everywhere() {
  local address from process
  process=$(visitor)
  for address in $(cloud_stream_addresses | grep -E "${1:-.}"); do
    for from in 'on cp' 'on cloud' "on cp nsenter -n -t $process"; do
      # shellcheck disable=SC2086 # the words of a command
      echo "$(who_answers "$address" $from) at $address $from" &
    done
  done
  wait
}

# A pod on the control plane, from whose network namespace tests dial.
start_visitor() {
  k delete pods -l app=visitor --field-selector status.phase=Failed >/dev/null
  pod_manifest visitor cp | jq '.metadata.labels = {app: "visitor"}' | k apply -f - >/dev/null
  PATIENCE=70 k wait --for=condition=Ready pod/visitor --timeout=60s >/dev/null
}
visitor() { process_of app=visitor | cut -d' ' -f2; }

doctor() { on cp edgegate doctor "$@"; }
rules() { for name in cp cloud; do on "$name" sh -ec 'nft list tables; iptables-save; iptables-legacy-save; ipset list -name' || return; done; }

objects() {
  k get -A -o name pods,services,serviceaccounts,secrets,configmaps,deployments,daemonsets,jobs,poddisruptionbudgets,networkpolicies,roles,rolebindings,clusterroles,clusterrolebindings,csr
}
files_on_hosts() { find "$LAB"/{cp,cloud}/root/var/lib/edgegate -mindepth 1; }
stored() { cloud get secrets -l app.kubernetes.io/component=certificates -o json | jq -r '.items[].data // {} | keys[]'; }
