# shellcheck shell=bash
# With the chart's defaults, rights to one node or one namespace reach no further.

quietly chart install
await 60 reachable
only_edge_a get,create

jq -n '{apiVersion: "v1", kind: "Service", metadata: {name: "squatter"}, spec: {externalIPs: ["192.168.1.100"], ports: [{port: 10350}]}}' | k create -f - >/dev/null
await 20 prints 'default/squatter' on cp iptables-save
check "a Service on an edge's address and kubelet port takes nothing, though kube-proxy has its rule" exec_works
k delete service squatter >/dev/null

# not_reached METHOD: the simulated edge answers for any pod, so the audit log is the judge
not_reached() {
  upgrade_via_edge_a "$1" portForward/default/web-b
  await 5 prints '"pod":"web-b"[^}]*"route":"portForward"' cloud logs deployment/edgegate -c edgegate --tail 1 &&
    lacks '"node":"edge-b"' cloud logs deployment/edgegate -c edgegate --tail 1
}
for address in 192.168.2.100 192.168.1.100; do
  edge edge-b 12 $address
  pod web-b edge-b
  check "edge-b at $address has logs" await 60 reachable web-b
  check "which the audit log shows" await 5 prints '"node":"edge-b"' cloud logs deployment/edgegate -c edgegate --tail 1
  check "the node proxy of edge-a reaches its own pod" await 20 exits_printing 28 'status 101' upgrade_via_edge_a POST portForward/default/web
  for method in GET POST; do
    check "but a $method through it gets no port-forward to edge-b's" not_reached $method
  done
  [[ $address != 192.168.1.100 ]] || check "each of two nodes on one address has a port of its own" test "$(port_of edge-a)" != "$(port_of edge-b)"
  remove_edge edge-b
done
check "alone again, a node has the usual port" await 20 prints '^10350$' port_of edge-a

k delete clusterrole,clusterrolebinding neighbour >/dev/null
quietly uninstall
