# shellcheck shell=bash
# No stranger, tenant or stuck output takes a node or the gateway away from everyone else.

gateway cloud
await 30 reachable

# The flood comes from the host of the probe and of the API server, so its address does not set it apart.
serves_in_flood() {
  local status=0
  start cp flood python3 "$REPO/tests/cluster/idle_flood.py" 10.77.0.3 10003 10004 10006
  logged cp flood flooding || return
  for _ in 1 2 3 4 5; do on cp curl -fsS --max-time 1 http://10.77.0.3:10006/healthz && exec_works && sleep 0.3 || status=1; done
  start_edge edge-a
  await 15 reachable && running cp flood || status=1
  stop cp flood KILL
  return $status
}
check "under 2,500 idle connections and 200 more a second on each port, health answers in 1 s, and execs and edges get in" serves_in_flood

k delete events --all >/dev/null
ca stranger-ca
leaf stranger stranger-ca '/CN=WORDS OF A STRANGER' clientAuth
DAYS=0 leaf expired-stranger stranger-ca '/CN=WORDS OF A STRANGER' clientAuth
EDGE_STREAM=false start_edge edge-a
sleep 2
for name in stranger expired-stranger; do
  check "the $name is refused a tunnel" prints 'status 403' anonymous cp https://10.77.0.3:10004/v1/kubeedge/connect -k --cert "$PKI/$name.crt" --key "$PKI/$name.key" \
    -H 'Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==' -H 'SessionHostNameOverride: edge-a'
done
operators_view() { k get events; on cloud edgegate nodes; ! k logs web && ! on cp edgegate doctor edge-a; }
check "its words are in the gateway's log" logged cloud gateway 'WORDS OF A STRANGER.*join it again'
check "but in no Event, error or report" lacks 'STRANGER|join it again' operators_view
edge_certificate misnamed /O=system:nodes/CN=system:node:other
start_edge edge-a cloud misnamed
check "and a real refusal still becomes an Event" await 30 prints 'names another node' k get events
start_edge edge-a
await 60 reachable

k create namespace tenant >/dev/null
k -n tenant create rolebinding edit --clusterrole edit --user tenant >/dev/null
jq -n '{apiVersion: "v1", kind: "Service", metadata: {name: "s"}, spec: {type: "LoadBalancer", externalIPs: ["192.168.1.100"], ports: [{port: 80}]}}' |
  k -n tenant --as tenant create -f - >/dev/null
k -n tenant patch service s --subresource status -p '{"status":{"loadBalancer":{"ingress":[{"ip":"192.168.1.100"}]}}}' >/dev/null
sleep 3
check "a tenant's Service and its load balancer take no address from a node" exec_works
bare_edge pretender "$(k -n tenant get service s -o 'jsonpath={.spec.clusterIP}')"
check "a cluster IP is still left out, with an Event" await 10 prints 'AddressLeftOut.*belongs to the Service tenant/s' k describe node pretender
k delete node pretender >/dev/null
k delete service s -n tenant >/dev/null

account follower
k create role logs --verb get --resource pods/log >/dev/null
k create rolebinding logs --role logs --serviceaccount kubeedge:follower >/dev/null
start cp followers curl -sN --parallel --parallel-max 258 --cacert "$PKI/server-ca.crt" -H "Authorization: Bearer $(cat "$LAB/follower.token")" \
  "$API/api/v1/namespaces/default/pods/web/log?follow=true&n=[1-258]"
check "of 258 log followers, those past their share are told the limit" logged cp followers 'logs in the namespace default.*limits.streamsPerNode'
check "beside them, exec works" exec_works
check "and scrapes do" k get --raw /api/v1/nodes/edge-a/proxy/metrics/resource
check "and doctor finds no fault" prints '0 of 1 edge nodes have a fault' on cp edgegate doctor edge-a
stop cp followers
k delete role,rolebinding logs >/dev/null
gateway cloud 'limits: {streamsPerNode: 1}'
await 30 reachable
start cp follower kubectl logs -f web
logged cp follower hello
check "when a node is full, doctor names the limit" fails_with 'limits.streamsPerNode.*\(limit-reached\)' on cp edgegate doctor edge-a

gateway cloud 'log: {level: error}'
await 30 reachable
start cp shell kubectl exec web -- sleep 20
await 10 prints '^1$' metric streams
stop cloud gateway KILL
check "an exec that is open at SIGKILL has left a record, at any log level" logged cloud gateway 'stream started.*user="system:apiserver".*pod="web".*route="exec"'

mkfifo "$LAB/stalled"
exec {stalled}<>"$LAB/stalled"
echo "kubeconfig: $LAB/cloudcore.kubeconfig" >"$LAB/cloud/stalled.yaml"
! has_shared_identity || echo 'tunnel: {allowSharedIdentity: true}' >>"$LAB/cloud/stalled.yaml"
dd if=/dev/zero of="$LAB/stalled" bs=1 oflag=nonblock 2>/dev/null || true
start cloud gateway sh -c "exec edgegate serve --config $LAB/cloud/stalled.yaml >$LAB/stalled 2>&1"
check "with its output in a full pipe, the gateway serves" await 30 exec_works
check "and stops on SIGTERM" within 5 stop cloud gateway
exec {stalled}>&-
rm "$LAB/stalled"

host cloud2 4
cloudcore cloud2
gateway cloud
await 30 reachable
gateway cloud2
dnat cp
# The edge's next dial reaches the other replica, as through a load balancer.
on edge-a iptables -t nat -A OUTPUT -p tcp --dport 10004 -j DNAT --to 10.77.0.4
start cp follower kubectl logs -f web
logged cp follower hello
signal cloud gateway TERM
check "with logs -f open, a drain moves the node to a ready replica in 5 s" within 5 eval 'prints "^1$" metric tunnels cloud2 && exec_works'
check "and the follower is told why its log ends" logged cp follower 'cut short.*shutting down'
on edge-a iptables -t nat -F OUTPUT
gateway cloud
stop cloud2 gateway
remove_host cloud2
rm -rf --one-file-system "$LAB/cloud2"
edit_record 'del(.ipTunnelPort["10.77.0.4"], .port["10352"])'
await 60 reachable

second_site
only_edge_a get,create
for path in portForward/default/web-b containerLogs/default/web-b/main 'exec/default/web-b/main?command=id&output=1'; do
  for method in GET POST; do
    [[ $method == GET || $path != containerLogs* ]] || continue
    check "without the relay, a $method on one node's proxy does not reach $path" prints 'does not show which node.*status 403' upgrade_via_edge_a $method "$path"
  done
done
via_dots() { anonymous cp "$API/api/v1/nodes/edge-a/proxy/$1/$1/$1/containerLogs/default/web-b/main" -H "Authorization: Bearer $(cat "$LAB/neighbour.token")"; }
for dots in .. %2e%2e; do check "nor does a path with $dots" prints 'status 40[034]$' via_dots $dots; done
check "and doctor warns of that" prints 'warning +relay .*port-forward is refused' on cp edgegate doctor edge-a
remove_edge edge-b
