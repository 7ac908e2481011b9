# shellcheck shell=bash
# The README's way from the x509 error to working logs, life with the chart, and the way back.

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

stock_settings=$(cloudcore_settings) stock_pod=$(cloudcore_pod .metadata.uid)
settings_diff() { diff <(echo "$stock_settings") <(cloudcore_settings) || true; }
check "one command installs it, and proves it" prints 'Verified: .*edge-a' chart install --wait
check "logs" prints 'hello from edge-a' k logs web
for kind in websocket spdy; do check "exec over $kind" protocol $kind exec_works; done
check "with the node's own certificate, on edged's own port" prints 'CN=system:node:edge-a,O' certificate_at cp 192.168.1.100:10350
check "cloudcore was restarted inside its pod, so it cannot have moved" test "$(cloudcore_pod .metadata.uid)" == "$stock_pod"
check "one word of its settings changed" prints $'^[0-9c]+\n< +enable: true\n---\n> +enable: false$' \
  settings_diff
has_control_link
check "helm test runs doctor" await 60 prints 'ok +edged.*0 of 1 edge nodes have a fault' h test edgegate --logs
check "which finds nothing to warn of" await 60 lacks 'warning|BROKEN' doctor

may() { k auth can-i --as system:serviceaccount:kubeedge:edgegate -n kubeedge "$@"; }
for right in 'get secrets/casecret' 'list secrets' 'watch secrets/cloudcoresecret' 'watch configmaps/tunnelport' 'create pods' 'get nodes --subresource proxy'; do
  # shellcheck disable=SC2086 # several words
  check "the gateway may not $right" fails_with '\bno$' may $right
done
check "the relay may read no Secret" fails_with '^no' may get secrets/casecret --as system:serviceaccount:kubeedge:edgegate-relay
check "the hooks' accounts are gone" lacks 'edgegate.installer|(account|role).*edgegate.doctor' objects

issued() { metric 'issuances_total{result="ok"}' "$HUB"; }
link=$(control_link) pods=$(gateway_pods)
follow_logs
check "an upgrade of every pod, with logs -f open, leaves logs down for at most 5 s" logs_stay_up 5 chart upgrade --set image.tag=2
check "it did replace the gateway" test "$(gateway_pods)" != "$pods"
check "the control link never broke" test "$(control_link)" == "$link"
check "no certificate was signed again" prints '^0$' issued

start cp shell sh -c "{ until [ -e $LAB/restarted ]; do sleep 0.2; done; echo survived; } | kubectl exec -i web -- cat"
await 10 prints '^1$' metric streams "$HUB"
follow_logs
check "replacing cloudcore's pod, with logs -f open, leaves logs up" logs_stay_up 5 replace_cloudcore
touch "$LAB/restarted"
check "an exec lives through it" logged cp shell survived
rm "$LAB/restarted"
stop cp follower
check "the kubelet port stays" prints '^10350$' port_of edge-a
entries=$(record)
edit_record '.ipTunnelPort = {}'
check "with the tunnelport entry gone, a new gateway works" logs_stay_up 5 eval 'cloud rollout restart deployment/edgegate && rolled_out deployment/edgegate'
edit_record "$entries"
await 30 prints '^1$' eval 'gateway_pods | wc -l'

# An edge may create pods on itself, and report any address for them.
pod_manifest impostor edge-a | jq '.metadata.labels = {"app.kubernetes.io/name": "edgegate", "app.kubernetes.io/component": "gateway"}' | cloud create -f - >/dev/null
[[ -n ${KUBEEDGE_BIN:-} ]] || cloud get pod impostor -o json | jq '.status += {podIP: "10.79.0.9", podIPs: [{ip: "10.79.0.9"}]}' |
  k replace --raw /api/v1/namespaces/kubeedge/pods/impostor/status -f - >/dev/null
await 60 prints 10.79.0 cloud get endpointslices -l kubernetes.io/service-name=edgegate
on cp iptables -A OUTPUT -d 10.79.0.0/24 -j REJECT
cloud scale deployment/edgegate --replicas 0 >/dev/null
check "doctor sees a relay left without a gateway" await 60 fails_with 'BROKEN +relay .*no gateway.s pod' doctor
check "which dials no pod of an edge's in its place" prints $'\n *0 +0 REJECT' on cp iptables -vnL OUTPUT
on cp iptables -D OUTPUT -d 10.79.0.0/24 -j REJECT
cloud delete pod impostor --force &>/dev/null
cloud scale deployment/edgegate --replicas 1 >/dev/null
await 60 reachable

# A connection from before the fault keeps its translation, and must not hide that new ones fail.
k get --raw /api/v1/nodes/edge-a/proxy/healthz >/dev/null
on cp iptables -A INPUT -p tcp --dport 10007 --syn -j REJECT --reject-with tcp-reset
check "a pooled connection hides no fault from doctor" eval 'k get --raw /api/v1/nodes/edge-a/proxy/healthz && fails_with "BROKEN +redirect" doctor edge-a'
on cp iptables -D INPUT -p tcp --dport 10007 --syn -j REJECT --reject-with tcp-reset

has_control_link
link=$(control_link)
upgrade_cloudcore
check "an upgrade of cloudcore's chart turns cloudStream on, and /readyz says so" await 10 prints 'cloudStream on.*status 503' health /readyz
check "so does a metric" prints '^1$' metric cloudstream_on "$HUB"
check "and an Event" await 10 prints 'CloudStreamOn.*configmap/cloudcore' cloud get events
check "and doctor" names cloudstream-on 'helm upgrade edgegate'
check "doctor's fix brings logs back" eval "h upgrade edgegate $CHART --reuse-values && reachable"
check "without a restart of cloudcore" test "$(control_link)" == "$link"
upgrade_cloudcore
replace_cloudcore
check "a cloudcore that starts with cloudStream on finds its ports free" await 30 cloud_stream_answers
check "and has never crashed" prints '^0$' restarts
check "helm test fails meanwhile" fails_with cloudstream-on h test edgegate
check "an upgrade of the chart mends that too" prints 'restart cloudcore.*Verified' chart upgrade --set image.tag=2

# This relay gets no chance to remove its rules.
relay=$(cloud get pods -l app.kubernetes.io/component=relay --field-selector spec.nodeName=cp -o 'jsonpath={.items[0].status.containerStatuses[0].containerID}')
on cp ctr -n k8s.io task kill --signal STOP "${relay#*//}"
check "helm uninstall" uninstall
check "restores cloudcore's settings" prints '^true$' cloud_stream_setting
check "and cloudStream runs again" await 30 cloud_stream_answers
check "no rule is left, not even a killed relay's" lacks 'edgegate|EDGEGATE' rules
check "no key is left" lacks . find "$LAB"/{cp,cloud}/root/var/lib/edgegate -type f
check "no object is left" await 30 lacks edgegate objects
check "no annotation is left" lacks edgegate/ k get node/edge-a configmap/cloudcore -n kubeedge -o yaml
replace_cloudcore
