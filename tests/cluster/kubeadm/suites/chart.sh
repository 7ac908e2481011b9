# shellcheck shell=bash
# The README's way from the x509 error to working logs, life with the chart, and its removal.

if [[ $HUB != cp ]]; then
  check "at first, no rule is on the control plane, and doctor names the mode" \
    await 60 fails_with "iptables-manager, in .${IPTABLES_MODE:-external}. mode.* on cp.*Fix: [^"$'\n'"]*chart" doctor edge-a
fi
if [[ -z ${KUBEEDGE_BIN:-} ]]; then
  k get node edge-a -o json | jq '.status.daemonEndpoints.kubeletEndpoint.Port = 10351' | k replace --raw /api/v1/nodes/edge-a/status -f - >/dev/null
fi
# With KubeEdge's rule on the control plane too, the fault is the one that people report.
[[ $HUB == cp && -n ${KUBEEDGE_BIN:-} ]] || on cp iptables -t nat -A OUTPUT -p tcp --dport 10351:10399 -j DNAT --to "$(address_of "$HUB"):10003"
check "without edgegate, logs fail with the x509 error" await 60 fails_with x509 k logs web
on cp iptables -t nat -D OUTPUT -p tcp --dport 10351:10399 -j DNAT --to "$(address_of "$HUB"):10003" 2>/dev/null || true
start_visitor
check "and cloudStream answers anyone, at each of its addresses" await 30 answers_everywhere cloudStream
anonymous_log() { on cp curl -sSk --max-time 3 "https://$(address_of "$HUB"):10003/containerLogs/default/web/main"; }
check_real "even with a pod's log" await 20 prints hello anonymous_log

has_control_link
stock=$(cloudcore_state)
is_untouched() { diff <(echo "$stock") <(cloudcore_state); }
check "one command installs it" prints 'helm test edgegate' chart install
check "logs" within 20 prints 'hello from edge-a' k logs web
for kind in websocket spdy; do check "exec over $kind" protocol $kind exec_works; done
check "with the node's own certificate, on edged's own port" prints 'CN=system:node:edge-a,O' certificate_at cp 192.168.1.100:10350
check "the gateway sees the edge's own address" prints 'tunnel connected node=edge-a peer=10.77.0.11:' cloud logs deployment/edgegate -c edgegate
shown() { on "$@" openssl s_client -connect "$(address_of "$HUB"):10003" -servername edge-a </dev/null 2>/dev/null | openssl x509 -noout -ext subjectAltName; }
check "a pod is shown a node's certificate at cloudStream's port" prints DNS:edge-a shown cp nsenter -n -t "$VISITOR"
check "and an outsider is not" prints outsider.edgegate.invalid shown edge-a
check "the gateway now answers at each of cloudStream's addresses" answers_everywhere gateway
check "helm test runs doctor" await 60 prints 'ok +steering.*ok +edged.*0 of 1 edge nodes have a fault' h test edgegate --logs
check "which finds nothing to warn of" await 60 lacks 'warning|BROKEN' doctor

may() { k auth can-i --as "system:serviceaccount:kubeedge:$1" -n kubeedge "${@:2}"; }
for account in edgegate edgegate-host-relay; do
  check "$account may watch nodes" prints '\byes$' may $account watch nodes
  for right in 'get secrets/casecret' 'list secrets' 'create pods' 'patch configmaps/cloudcore' 'get nodes --subresource proxy'; do
    # shellcheck disable=SC2086 # several words
    check "but not $right" fails_with '\bno$' may $account $right
  done
done
read_keys() { on "$HUB" setpriv --bounding-set -all sh -c 'cd /var/lib/edgegate/chart/certificates && ls && cat ./*.json >/dev/null'; }
check "root without capabilities, as the relay is, can list the keys but not read them" fails_with 'json.*Permission denied' read_keys

issued() { metric 'issuances_total{result="ok"}'; }
pods=$(gateway_pods) tunnels=$(tunnels_at_cloud_stream)
follow_logs
check "an upgrade of every pod, with logs -f open, leaves logs down for at most 5 s" logs_stay_up 5 chart upgrade --set image.tag=2
check "it did replace the gateway" test "$(gateway_pods)" != "$pods"
check "no certificate was signed again" prints '^0$' issued
check "so does a rollback" logs_stay_up 5 eval 'h rollback edgegate && settled'

tunnel_socket() { on edge-a ss -Htn state established dport = :10004 | awk '{ print $3 }' | grep .; }
socket=$(tunnel_socket)
signal_relay "$HUB" STOP
# The kubelet port is steered through the relay's process, and the tunnel port by the kernel alone.
is_covered() { answers_everywhere 'gateway|nobody' && answers_everywhere gateway '004$'; }
check "with the relay frozen, tunnels still reach the gateway, and nobody cloudStream" is_covered
signal_relay "$HUB" KILL
check "and with the relay killed" is_covered
cloud delete pods -l app.kubernetes.io/component=relay --wait=false >/dev/null
check "and while its pods are replaced" eval 'is_covered && settled'
check "the tunnel kept its socket through all that" test "$(tunnel_socket)" == "$socket"
on "$HUB" nft delete table inet edgegate
check "rules that someone deletes are soon back" within 3 on "$HUB" nft list chain inet edgegate guard

# An edge may create pods on itself, and report any address for them.
pod_manifest impostor edge-a | jq '.metadata.labels = {"app.kubernetes.io/name": "edgegate", "app.kubernetes.io/component": "gateway"}' | cloud create -f - >/dev/null
[[ -n ${KUBEEDGE_BIN:-} ]] || cloud get pod impostor -o json |
  jq '.status += {podIP: "10.79.0.9", podIPs: [{ip: "10.79.0.9"}], conditions: [{type: "Ready", status: "True"}]}' |
  k replace --raw /api/v1/namespaces/kubeedge/pods/impostor/status -f - >/dev/null
await 60 prints 10.79.0 cloud get endpointslices -l kubernetes.io/service-name=edgegate
on cp iptables -A OUTPUT -d 10.79.0.0/24 -j REJECT
cloud scale deployment/edgegate --replicas 0 >/dev/null
check "doctor sees a relay left without a gateway" await 60 fails_with 'BROKEN +relay .*no gateway.s pod' doctor
check "nobody answers at cloudStream's addresses then" await 10 answers_everywhere nobody
check "and the relay dials no pod of an edge's in its place" prints $'\n *0 +0 REJECT' on cp iptables -vnL OUTPUT
on cp curl -s http://10.79.0.9:10003/ || true
check "which that counter would show" prints $'\n *1 +[0-9]+ REJECT' on cp iptables -vnL OUTPUT
on cp iptables -D OUTPUT -d 10.79.0.0/24 -j REJECT
cloud delete pod impostor --force &>/dev/null
cloud scale deployment/edgegate --replicas 1 >/dev/null
await 60 reachable
check "cloudStream got no tunnel in all that time" prints "^$tunnels\$" tunnels_at_cloud_stream
check "and cloudcore's objects, its process and the control link are the same" is_untouched

# A connection from before the fault keeps its translation, and must not hide that new ones fail.
k get --raw /api/v1/nodes/edge-a/proxy/healthz >/dev/null
on cp iptables -A INPUT -p tcp --dport 10007 --syn -j REJECT --reject-with tcp-reset
check "a pooled connection hides no fault from doctor" eval 'k get --raw /api/v1/nodes/edge-a/proxy/healthz && fails_with "BROKEN +redirect" doctor edge-a'
on cp iptables -D INPUT -p tcp --dport 10007 --syn -j REJECT --reject-with tcp-reset

start cp shell sh -c "{ until [ -e $LAB/restarted ]; do sleep 0.2; done; echo survived; } | kubectl exec -i web -- cat"
await 10 prints '^1$' metric streams
cloud_stream() { upgrade_cloudcore --set "cloudCore.modules.cloudStream.enable=$1" && replace_cloudcore; }
check "a plain upgrade of cloudcore's chart leaves logs up" logs_stay_up 2 upgrade_cloudcore
check "so does a new pod with cloudStream off" logs_stay_up 2 cloud_stream false
check "and one with cloudStream on" logs_stay_up 2 cloud_stream true
touch "$LAB/restarted"
check "an exec lives through all three" logged cp shell survived
rm "$LAB/restarted"
check "the kubelet port stays" prints '^10350$' port_of edge-a

if [[ $HUB == cloud ]]; then
  check "the alert's metric is 0 while the relays steer" prints '^0$' metric cloudstream_open
  relays_on() { cloud patch daemonset edgegate-host-relay --type merge -p "{\"spec\":{\"template\":{\"spec\":{\"nodeSelector\":$1}}}}" >/dev/null && settled; }
  relays_on '{"kubernetes.io/hostname": "cp"}'
  on cloud nft delete table inet edgegate
  start_edge edge-a
  check "with no relay beside cloudcore, doctor says that cloudStream is open" \
    await 30 fails_with 'BROKEN +cloudstream +cloudStream answers at 10.77.0.3:10004.*BROKEN +steering +no ready relay runs on cloud' doctor
  check_real "and whose tunnel it holds" await 30 fails_with 'holds the tunnel of edge-a' doctor
  check "helm test fails" fails_with cloudstream-open h test edgegate --logs
  check "and the metric is 1" await 40 prints '^1$' metric cloudstream_open
  relays_on null
  check "a relay there takes the tunnel back" within 20 reachable
fi

has_control_link
stock=$(cloudcore_state) tunnels=$(tunnels_at_cloud_stream)
check "the rules and the keys can be seen" prints 'edgegate.*json' eval "rules; find $LAB/{cp,cloud}/root/var/lib/edgegate -type f"
check "helm uninstall" h uninstall edgegate
check "the edge is back on cloudStream within 15 s" within 15 has_more_tunnels_than "$tunnels"
check_real "which serves it" await 10 prints hello anonymous_log
gone
check "no rule is left" lacks 'edgegate|EDGEGATE' rules
check "no key is left" lacks . find "$LAB"/{cp,cloud}/root/var/lib/edgegate -type f
check "cloudcore noticed nothing" is_untouched
check "the last test's pod and the annotation stay" prints 'pod/edgegate-doctor.*edgegate/holder' eval 'objects; k get nodes -o yaml'
{ cloud delete pod edgegate-doctor && k annotate nodes --all edgegate/holder-; } >/dev/null
check "after the manual's two commands, no object is left" await 30 lacks edgegate objects
check "and no annotation" lacks edgegate/ k get nodes -o yaml
k delete pod visitor >/dev/null
