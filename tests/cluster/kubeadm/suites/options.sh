# shellcheck shell=bash
# The chart's optional parts.

for kind in ServiceMonitor PrometheusRule; do
  jq -n --arg kind $kind '($kind | ascii_downcase + "s") as $plural | {apiVersion: "apiextensions.k8s.io/v1", kind: "CustomResourceDefinition",
    metadata: {name: "\($plural).monitoring.coreos.com"}, spec: {group: "monitoring.coreos.com", scope: "Namespaced", names: {kind: $kind, plural: $plural},
    versions: [{name: "v1", served: true, storage: true, schema: {openAPIV3Schema: {type: "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}'
done >"$LAB/crds.json"
k apply -f "$LAB/crds.json" >/dev/null

stop edge-a edge KILL
check "the chart installs with no edge connected" chart install
start_edge edge-a
check "an edge that comes later works" await 60 reachable

OPTIONS=(--set approver.enabled=true --set 'monitoring.serviceMonitor.enabled=true,monitoring.rules.enabled=true,monitoring.dashboard.enabled=true'
  --set settings.certificates.addressRanges=192.168.1.100 --set settings.listen.kubelet=:10013 --set settings.log.level=INFO --set settings.limits.spoolTotal=4G)
rm -rf "$LAB"/{cp,cloud}/root/var/lib/edgegate/chart/certificates/*
# shellcheck disable=SC2016 # for eval
check "an upgrade to the separate approver, monitoring and another port" eval 'chart upgrade "${OPTIONS[@]}" && await 30 reachable'
check "the gateway may no longer approve" fails_with '\bno$' k auth can-i patch certificatesigningrequests --subresource approval --as system:serviceaccount:kubeedge:edgegate
check "yet it has a new certificate" prints '^1$' metric 'issuances_total{result="ok"}'
cloud get prometheusrule edgegate -o json | jq .spec >"$LAB/rules.json"
check "the PrometheusRule holds the alerts" prints 'SUCCESS: 13 rules' promtool check rules "$LAB/rules.json"
check "the dashboard is whole" eval "cloud get configmap edgegate-dashboard -o 'jsonpath={.data.edgegate\\.json}' | cmp - $REPO/deploy/monitoring/dashboard.json"
k create clusterrole scraper --verb get --resource nodes/metrics >/dev/null
k create clusterrolebinding scraper --clusterrole scraper --user scraper >/dev/null
cp "$LAB"/cp/root/etc/kubernetes/pki/ca.{crt,key} "$PKI"
leaf scraper ca /CN=scraper clientAuth
scrape() {
  local port
  port=$(cloud get service edgegate -o "jsonpath={.spec.ports[?(@.name=='$(cloud get servicemonitor edgegate -o 'jsonpath={.spec.endpoints[0].port}')')].port}")
  on cp curl -sSk --cert "$PKI/scraper.crt" --key "$PKI/scraper.key" "https://$(cloud get pods -l app.kubernetes.io/component=gateway -o 'jsonpath={.items[0].status.podIP}'):$port/metrics"
}
check "the ServiceMonitor's port serves metrics to a scraper" prints 'edgegate_kubelet_port 10350' scrape
k delete clusterrole,clusterrolebinding scraper >/dev/null

for backend in iptables iptables-legacy nftables; do
  check "an upgrade to the back end $backend leaves logs down for at most 5 s" logs_stay_up 5 chart upgrade "${OPTIONS[@]}" --set relay.backend=$backend
  check "and cloudStream covered" prints '^gateway$' who_answers "$(address_of "$HUB"):10004" on edge-a
  [[ $backend == nftables ]] || check "with rules that can be listed" prints EDGEGATE rules
done
check "no rule of the earlier back ends is left" await 30 lacks EDGEGATE rules

quietly uninstall
k delete -f "$LAB/crds.json" >/dev/null
