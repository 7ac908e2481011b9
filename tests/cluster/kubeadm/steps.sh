# shellcheck shell=bash
# What the suites do to the cluster, and how they look at it.

CHART=$REPO/deploy/chart
IMAGE_VALUES=(--set "image.repository=$IMAGE" --set image.tag=1)

# chart install|upgrade [HELM_FLAG...]
chart() {
  local values=("${IMAGE_VALUES[@]}")
  ! has_shared_identity || values+=(--set settings.tunnel.allowSharedIdentity=true)
  [[ $1 == install ]] || values+=(--install)
  h "$1" edgegate "$CHART" "${values[@]}" "${@:2}"
}
uninstall() { h uninstall edgegate; }

# upgrade_cloudcore [HELM_FLAG...]: as an operator would, which puts the chart's own ConfigMap back
upgrade_cloudcore() {
  local flags=(--reuse-values)
  ! is_helm_4 || flags+=(--force-conflicts)
  h upgrade cloudcore "$CLOUDCORE_CHART" "${flags[@]}" "$@" >/dev/null
}

cloudcore_pod() { cloud get pods -l kubeedge=cloudcore -o json | jq -er ".items | map(select(.metadata.deletionTimestamp == null)) | last | $1"; }
cloudcore_settings() { cloud get configmap cloudcore -o 'jsonpath={.data.cloudcore\.yaml}'; }
cloud_stream_setting() { cloudcore_settings | grep -A1 'cloudStream:' | awk '$1 == "enable:" { print $2 }'; }
restarts() { cloudcore_pod '[.status.containerStatuses[].restartCount] | add'; }
gateway_pods() { cloud get pods -l app.kubernetes.io/component=gateway -o name; }

# The edge's end of its connection to cloudcore, which changes whenever that breaks.
control_link() { on edge-a ss -Htn state established dport = :10000 | awk '{ print $3 }' | grep .; }
has_control_link() { await 90 control_link; }

# A new pod also starts the kubelet's restart back-off afresh.
replace_cloudcore() {
  PATIENCE=60 cloud delete pods -l kubeedge=cloudcore >/dev/null
  await 90 cloudcore_pod '.status.containerStatuses | all(.state.running)'
  has_control_link
}

# move_cloudcore pod|host: on the pod network, an external IP of its Service plays the load balancer
move_cloudcore() {
  local addresses=null on_host=true
  [[ $1 == host ]] || addresses="[\"$(address_of "$HUB")\"]" on_host=false
  cloud patch service cloudcore --type merge -p "{\"spec\":{\"externalIPs\":$addresses}}" >/dev/null
  upgrade_cloudcore --set "cloudCore.hostNetWork=$on_host"
  rolled_out deployment/cloudcore
  await 60 prints '^1$' eval 'cloud get pods -l kubeedge=cloudcore -o name | wc -l'
  start_edge edge-a
  has_control_link
}

# The stand-in does not write the tunnelport record.
register_cloudcore() {
  [[ -n ${KUBEEDGE_BIN:-} ]] || edit_record "{ipTunnelPort: {\"$(cloudcore_pod .status.podIP)\": 10351}, port: {\"10351\": true}}"
}

doctor() { on cp edgegate doctor "$@"; }
# names CAUSE [PATTERN]: doctor exits 1, with that as the node's first broken hop and PATTERN in its fix
names() { await 60 fails_with "edge-a.*First broken hop: [a-z-]+ \($1\).  Fix: [^"$'\n'"]*${2:-}" doctor edge-a; }
health() { on cp curl -sS --max-time 2 -w ' status %{http_code}' "http://$(cloudcore_pod .status.podIP):10006$1"; }
cloud_stream_answers() { prints 'status 404' on cp curl -sk --max-time 2 -w 'status %{http_code}' "https://$(cloudcore_pod .status.podIP):10003/healthz"; }
rules() { for name in cp cloud; do on "$name" sh -ec 'nft list tables; iptables-save; iptables-legacy-save; ipset list -name' || return; done; }

follow_logs() {
  start cp follower kubectl logs -f web
  logged cp follower hello
}

# logs_stay_up SECONDS COMMAND...: reads logs all the while, and notes the longest time between two that worked
logs_stay_up() {
  local status=0
  # shellcheck disable=SC2016 # for the inner shell
  start cp reader bash -c 'while :; do timeout 2 kubectl logs web --limit-bytes 5 2>&1 | grep -q hello && date +%s%3N; sleep 0.1; done'
  logged cp reader . && "${@:2}" || status=1
  await 30 reachable
  now_ms >>"$LAB/cp/reader.log"
  stop cp reader
  at_most "$(($1 * 1000))" ms "$(sort -n "$LAB/cp/reader.log" | awk 'NR > 1 && $1 - last > gap { gap = $1 - last } { last = $1 } END { print gap + 0 }')" && return $status
}

objects() {
  k get -A -o name pods,services,serviceaccounts,configmaps,deployments,daemonsets,jobs,poddisruptionbudgets,roles,rolebindings,clusterroles,clusterrolebindings,csr
}

sidecar() { on cp "$REPO/deploy/install" "$@"; }
plain_relay() { sed "s|localhost/edgegate:0.1.0|$IMAGE:1|" "$REPO/deploy/relay.yaml" | k apply -f - >/dev/null; }

# sidecar_settings YAML
sidecar_settings() {
  local settings=$1
  ! has_shared_identity || settings+=$'\ntunnel: {allowSharedIdentity: true}'
  cloud create configmap edgegate --from-literal "edgegate.yaml=$settings" --dry-run=client -o yaml | cloud apply -f - >/dev/null
}

# bind NAME VERBS RESOURCES: gives that right to the user and the service account of that name
bind() {
  k create clusterrole "lab-$1" --verb "$2" --resource "$3"
  k create clusterrolebinding "lab-$1" --clusterrole "lab-$1" --user "$1" --serviceaccount "kubeedge:$1"
  k label {clusterrole,clusterrolebinding}"/lab-$1" lab=bound
} >/dev/null
