# shellcheck shell=bash
# The chart's optional parts, two cloudcores, and a cluster where cloudStream was never on.

for kind in ServiceMonitor PrometheusRule; do
  jq -n --arg kind $kind '($kind | ascii_downcase + "s") as $plural | {apiVersion: "apiextensions.k8s.io/v1", kind: "CustomResourceDefinition",
    metadata: {name: "\($plural).monitoring.coreos.com"}, spec: {group: "monitoring.coreos.com", scope: "Namespaced", names: {kind: $kind, plural: $plural},
    versions: [{name: "v1", served: true, storage: true, schema: {openAPIV3Schema: {type: "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}'
done >"$LAB/crds.json"
k apply -f "$LAB/crds.json" >/dev/null

upgrade_cloudcore --set cloudCore.modules.cloudStream.enable=false
replace_cloudcore
stop edge-a edge KILL
check "with no connected edge, the install says that there is none to try" prints 'Not verified: there is no connected edge' chart install
check "and where cloudStream was off, cloudcore is not restarted" prints '^0$' restarts
start_edge edge-a
check "an edge that comes later works" await 60 reachable

OPTIONS=(--set approver.enabled=true --set 'monitoring.serviceMonitor.enabled=true,monitoring.rules.enabled=true,monitoring.dashboard.enabled=true'
  --set settings.certificates.addressRanges=192.168.1.100 --set settings.listen.kubelet=:10013 --set settings.log.level=INFO --set settings.limits.spoolTotal=4G)
rm -rf "$LAB/$HUB/root/var/lib/edgegate/chart/certificates"/*
check "an upgrade to the separate approver, monitoring and another port" prints Verified chart upgrade "${OPTIONS[@]}"
check "the gateway may no longer approve" fails_with no k auth can-i patch certificatesigningrequests --subresource approval --as system:serviceaccount:kubeedge:edgegate
check "yet it has a new certificate" prints '^1$' metric 'issuances_total{result="ok"}' "$HUB"
cloud get prometheusrule edgegate -o json | jq .spec >"$LAB/rules.json"
check "the PrometheusRule holds the alerts" prints 'SUCCESS: 12 rules' promtool check rules "$LAB/rules.json"
check "the dashboard is whole" eval "cloud get configmap edgegate-dashboard -o 'jsonpath={.data.edgegate\\.json}' | cmp - $REPO/deploy/monitoring/dashboard.json"
k create clusterrole scraper --verb get --resource nodes/metrics >/dev/null
k create clusterrolebinding scraper --clusterrole scraper --user scraper >/dev/null
cp "$LAB"/cp/root/etc/kubernetes/pki/ca.{crt,key} "$PKI"
leaf scraper ca /CN=scraper clientAuth
scrape() {
  local port
  port=$(cloud get service edgegate -o "jsonpath={.spec.ports[?(@.name=='$(cloud get servicemonitor edgegate -o 'jsonpath={.spec.endpoints[0].port}')')].port}")
  on edge-a curl -sSk --cert "$PKI/scraper.crt" --key "$PKI/scraper.key" "https://$(address_of "$HUB"):$port/metrics"
}
check "the ServiceMonitor's port serves metrics to a scraper" prints 'edgegate_kubelet_port 10350' scrape
k delete clusterrole,clusterrolebinding scraper >/dev/null

original=$(cloud get secret casecret -o 'jsonpath={.data.cadata}')
set_tunnel_ca() { cloud patch secret casecret -p "{\"data\":{\"cadata\":\"$1\"}}" >/dev/null; }
set_tunnel_ca "$(openssl x509 -in "$PKI/ca.crt" -outform der | base64 -w0)"
check "doctor sees that KubeEdge's CA was replaced" fails_with 'stale-tunnel-ca.*helm upgrade' doctor
set_tunnel_ca "$original"

if [[ $HUB == cloud ]]; then
  upgrade_cloudcore --set-json 'cloudCore.tolerations=[{"operator":"Exists"}]' --set cloudCore.replicaCount=2 \
    --set-json 'cloudCore.strategy={"rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}'
  rolled_out deployment/cloudcore
  check "doctor sees a cloudcore with no gateway beside it" await 60 fails_with 'cloudcore runs on cp.*gateway-misplaced' doctor
  hosts() { cloud get pods -l app.kubernetes.io/component=gateway -o 'jsonpath={range .items[*]}{.spec.nodeName}{"\n"}{end}' | sort | xargs; }
  for tag in 1 2; do
    check "with two cloudcores, an upgrade leaves a gateway beside each" eval "chart upgrade --set image.tag=$tag && prints '^cloud cp\$' hosts"
  done
  start_edge edge-a cp
  check "the relay follows an edge to the other replica" await 30 eval 'k get node edge-a -o yaml | grep -q "holder.*10.77.0.2" && exec_works'
fi

check "helm uninstall leaves cloudStream off where it was off" eval "uninstall && prints '^false\$' cloud_stream_setting"
k delete -f "$LAB/crds.json" >/dev/null
upgrade_cloudcore --set cloudCore.modules.cloudStream.enable=true
[[ $HUB == cp ]] || upgrade_cloudcore --set-json 'cloudCore.tolerations=[]' --set cloudCore.replicaCount=1
rolled_out deployment/cloudcore
start_edge edge-a
replace_cloudcore
