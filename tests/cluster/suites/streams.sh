# shellcheck shell=bash
# Verified logs, exec and attach, with the `ca` issuer.

gateway cloud "$(ca_issuer)"
await 30 reachable

follows() { on cp timeout 3 kubectl logs -f web | grep -q hello; ((PIPESTATUS[0] == 124 && PIPESTATUS[1] == 0)); }
check "logs" prints '^hello from edge-a' k logs web
check "logs --follow stays open" follows
check_real "logs --tail --since --timestamps" prints '^20[-0-9T:.Z+]+ [^ ]' k logs web --tail 1 --since 10h --timestamps
check_real "logs --previous gives edged's own error" fails_with 'BadRequest.*previous terminated container' k logs web --previous

attaches() { { sleep 1; echo "echo-$1"; sleep 1; } | on cp timeout 4 kubectl attach -i web | grep -q "echo-$1"; ((PIPESTATUS[2] == 0)); }
# The terminal is resized a second after the command starts.
resizes() {
  sleep 5 | on cp timeout 20 script -qec "stty rows 30 cols 100; (sleep 2; stty rows 40 cols 120 </dev/tty) &
    kubectl exec -it web -- sh -c 'sleep 1; stty size; sleep 2; stty size'" /dev/null
}
for each in websocket spdy; do
  check "$each: exec with stdin" prints '^ping$' fed ping protocol "$each" k exec -i web -- cat
  check "$each: exit code" exits_printing 3 'exit code 3' protocol "$each" k exec web -- sh -c 'exit 3'
  check "$each: attach" protocol "$each" attaches "$each"
  check_real "$each: TTY and resize" prints '30 100.*40 120' protocol "$each" resizes
done

EDGE_A_ALONE='CN=system:node:edge-a,O=system:nodes.*Name: +.    IP Address:192.168.1.100, DNS:edge-a$'
check "a DNAT on another host gets the fleet certificate" prints 'CN=system:node:edgegate:fleet' certificate_at cp 192.168.1.100:10351
check "SNI gets the node's own" prints "$EDGE_A_ALONE" certificate_at cp 192.168.1.100:10351 -servername edge-a
dnat cloud
check "a DNAT on the gateway's host gets the node's own" prints "$EDGE_A_ALONE" certificate_at cloud 192.168.1.100:10351
check "conntrack's own address is no destination" prints 'CN=system:node:edgegate:fleet' certificate_at cp 192.168.1.100:10351
undnat cloud

WEB_LOGS=https://192.168.1.100:10351/containerLogs/default/web/main
leaf node-own client-ca /O=system:nodes/CN=system:node:edge-a clientAuth
edge_certificate forged /O=system:masters/CN=admin
check "no certificate is 401" prints 'status 401' anonymous cp "$WEB_LOGS"
check "a node's own certificate is 403" prints 'status 403' anonymous cp "$WEB_LOGS" --cert "$PKI/node-own.crt" --key "$PKI/node-own.key"
check "KubeEdge's CA vouches for no caller" prints 'is rejected.*status 401' anonymous cp "$WEB_LOGS" --cert "$PKI/forged.crt" --key "$PKI/forged.key"

for round in 1 2 3; do
  set_port edge-a 10350 >/dev/null
  check "a reset port is put back, round $round" within 5 prints '^10351$' port_of edge-a
done

k create service clusterip db --tcp 5432 --clusterip 10.78.0.54 >/dev/null
bare_node cloud-1 '{}' 10.77.0.50
bare_edge greedy 10.77.0.2 10.78.0.54 10.77.0.50 192.168.9.9
check "addresses that others hold are never minted" await 5 prints 'Name: +.    IP Address:192.168.9.9, DNS:greedy$' \
  certificate_at cp 10.77.0.3:10003 -servername greedy
check "and the log says why" logged cloud gateway '10.77.0.2 is never minted for this node: it belongs to the API server'
bare_edge streamless 192.168.9.10
pod_manifest stranded streamless | k apply -f - >/dev/null
check "a node that never had a tunnel says why" await 15 eval "PATIENCE=1 fails_with 'none was seen.*edgeStream.enable' k logs stranded"
set_port streamless 10250 >/dev/null
sleep 4
check "but a port that someone chose stays" prints '^10250$' port_of streamless
k delete pod/stranded node/streamless --force &>/dev/null
k delete node/greedy node/cloud-1 service/db >/dev/null
check "a deleted node loses its certificate" await 5 prints 'edgegate:fleet' certificate_at cp 10.77.0.3:10003 -servername greedy

second_site
check "two sites on one address: logs of the first" prints '^hello from edge-a' k logs web
check "two sites on one address: logs of the second" prints '^hello from edge-b' k logs web-b
check "two sites on one address: exec" prints '^hi$' k exec web-b -- echo hi
check_real "one node's proxy reaches no other node's pod" fails_with NotFound k get --raw /api/v1/nodes/edge-b/proxy/containerLogs/default/web/main
check "a scrape of the shared address names both" prints 'edge-a, edge-b.*status 502' kubelet cp https://192.168.1.100:10351/metrics/resource
check "the node proxy tells them apart" prints '"nodeName": ?"edge-b"' k get --raw /api/v1/nodes/edge-b/proxy/stats/summary

start_edge edge-b cloud forged
check "an edge with another name's certificate is refused" logged cloud gateway 'refused: its certificate .*CN=admin.*node=edge-b'
EDGE_STREAM=false start_edge edge-b
check "logs of an offline node say why" fails_with 'node edge-b has no tunnel: it was last seen' k logs web-b
for each in websocket spdy; do
  check "$each: exec on an offline node says why" fails_with 'node edge-b has no tunnel' protocol "$each" k exec web-b -- echo
done
check "the Node has an Event" prints 'TunnelLost.*edgegate' k describe node edge-b
remove_edge edge-b
check "idle memory is under 30 MiB" at_most 30720 KiB "$(memory_kib cloud gateway "$([[ $BUILD == */release ]] && echo VmRSS || echo RssAnon)")"
