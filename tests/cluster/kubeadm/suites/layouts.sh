# shellcheck shell=bash
# One install with no special values, while cloudcore takes each of its usual shapes.

if [[ $HUB != cloud ]]; then
  skip "cloudcore's layouts" "needs cloudcore on the worker"
  return
fi
quietly chart install
await 60 reachable
start_visitor
peer() { cloud exec deployment/edgegate -c edgegate -- edgegate nodes -o json | jq -r '.nodes[] | select(.name == "edge-a") | .tunnel.peer'; }

# dials ADDRESS:PORT PEER: an edge that dials there has exec, and the gateway sees it come from PEER
dials() {
  local before
  before=$(peer)
  TUNNEL_ADDRESS=$1 start_edge edge-a
  await 60 not prints "^(null|${before//[][]/.})\$" peer && await 30 exec_works && prints "^$2:" peer
}
one_cloudcore() { await 90 prints '^1$' eval 'cloud get pods -l kubeedge=cloudcore -o name | wc -l'; }

if [[ -n ${DUAL_STACK:-} ]]; then
  check "over IPv6" dials '[fd77::3]:10004' '.fd77::11.'
else
  check "over IPv6, to a gateway that has only IPv4" dials '[fd77::3]:10004' '10.80.3.1'
fi

upgrade_cloudcore --set-json 'cloudCore.strategy={"rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}'
move_cloudcore pod
check "on the pod network, by an external address" dials 10.77.0.3:10004 10.77.0.11
check "by a node port" dials 10.77.0.3:30004 10.77.0.11
check "by the node port of a host with no gateway" dials 10.77.0.2:30004 10.77.0.2
check "the gateway answers at each of cloudStream's addresses" answers_everywhere gateway
check "a new pod of cloudcore's there leaves logs up" logs_stay_up 2 replace_cloudcore
check "and is covered too" await 10 answers_everywhere gateway
check "doctor finds nothing to warn of" await 60 lacks 'warning|BROKEN' doctor
cloud scale deployment/edgegate --replicas 0 >/dev/null
check "with no gateway, nobody answers" await 30 answers_everywhere nobody
cloud scale deployment/edgegate --replicas 1 >/dev/null
await 60 reachable
check "cloudStream got no tunnel" prints '^0$' tunnels_at_cloud_stream
quietly chart upgrade --set service.enabled=true,service.type=NodePort,service.nodePort=30014
check "by the chart's own Service" dials 10.77.0.3:30014 '[0-9.]+'
quietly uninstall
check "without edgegate, cloudStream answers at all those addresses" await 30 answers_everywhere cloudStream
TUNNEL_ADDRESS=10.77.0.3:30004 start_edge edge-a
await 30 has_more_tunnels_than 0
quietly chart install
check "an install takes a tunnel that cloudStream's pod holds" within 20 exec_works
move_cloudcore host

two_cloudcores() {
  upgrade_cloudcore --set-json 'cloudCore.tolerations=[{"operator":"Exists"}]' --set cloudCore.replicaCount=2 && rolled_out deployment/cloudcore
}
await 30 reachable
check "a second cloudcore leaves logs up" logs_stay_up 2 two_cloudcores
check "an edge that dials the one with no gateway beside it" dials 10.77.0.2:10004 10.77.0.2
quietly chart upgrade --set replicas=2
check "with two gateways, one runs beside each" prints '^cloud cp$' \
  eval "cloud get pods -l app.kubernetes.io/component=gateway -o 'jsonpath={range .items[*]}{.spec.nodeName}{\"\\n\"}{end}' | sort | xargs"
start_edge edge-a cp
check "and the relay follows an edge to the other one" await 30 eval 'k get node edge-a -o yaml | grep -q "holder.*10.80.2." && exec_works'
quietly chart upgrade --set replicas=1
await 30 reachable

move_to() {
  upgrade_cloudcore --set cloudCore.replicaCount=1 --set "cloudCore.nodeSelector.kubernetes\.io/hostname=$1" && rolled_out deployment/cloudcore && one_cloudcore
}
check "cloudcore's move to the control plane leaves logs up" logs_stay_up 2 move_to cp
check "and cloudStream is covered there" answers_everywhere gateway
move_to cloud
start_edge edge-a
has_control_link

if [[ -n ${KUBEEDGE_BIN:-} ]]; then
  # With a new CA, an edge joins again.
  cloud delete secret casecret cloudcoresecret tokensecret >/dev/null
  cloud delete pods -l kubeedge=cloudcore --wait=false >/dev/null
  await 90 cloud get secret tokensecret
  stop edge-a edge KILL
  rm -r "$LAB"/edge-a/root/etc/kubeedge/{ca,certs}
  start_edge edge-a
  pods=$(gateway_pods)
  check "the gateway follows a new CA by itself" within 150 exec_works
  check "without a restart" test "$(gateway_pods)" == "$pods"

  cloud get configmap cloudcore -o json | jq '.metadata |= {name, namespace, labels, annotations}' >"$LAB/cloudcore-map.json"
  cloud scale deployment/cloudcore --replicas 0 >/dev/null
  cloud delete configmap cloudcore >/dev/null
  await 60 lacks cloudcore cloud get pods -o name
  quietly uninstall
  leaf stream server-ca /CN=cloudcore-stream serverAuth IP:10.77.0.3
  cp "$PKI/server-ca.crt" "$PKI/client-ca.crt"
  cloudcore cloud true
  await 60 grep -q 'get a new tunnel agent' "$LAB/cloud/cloudcore.log"
  quietly chart install
  check "cloudcore as a plain service on a Node" within 20 exec_works
  check "its cloudStream is covered" prints '^gateway$' who_answers 10.77.0.3:10003 on cp
  stop cloud cloudcore KILL
  k create -f "$LAB/cloudcore-map.json" >/dev/null
  cloud scale deployment/cloudcore --replicas 1 >/dev/null
else
  skip "a new CA, and cloudcore as a plain service" "needs KUBEEDGE_BIN"
fi

quietly uninstall
k delete pod visitor >/dev/null
rolled_out deployment/cloudcore
has_control_link
