# shellcheck shell=bash
# Node ports and pod ports from the cloud, with the commands and scrape configurations of the manual.
#   NODE_EXPORTER_BIN=FILE   node_exporter

MANUAL=$REPO/docs/monitoring.md
# blocks LANGUAGE PATTERN: the manual's code blocks that match
blocks() { awk -v fence="\`\`\`$1" -v pattern="$2" '/^```/ { if (inside && block ~ pattern) printf "%s", block; inside = $0 == fence; block = ""; next } { block = block $0 "\n" }' "$MANUAL"; }
direct() { on cloud curl -sS --max-time 8 -w ' status %{http_code}' "$@"; }
proxied() { k get --raw "/api/v1/$1"; }
captured() { on cloud nft list set inet edgegate edges4; }

# labelled_pod NAME NODE ADDRESS [JQ_FILTER]: the address is used only where no runtime gives one
labelled_pod() {
  POD_EDIT=".metadata.labels = {app: \"$1\", \"edgegate/reach\": \"true\"} | .spec.containers[0].ports = [{containerPort: 8080}, {containerPort: 8081}] | ${4:-.}" pod "$1" "$2"
  [[ -n ${KUBEEDGE_BIN:-} ]] || report_address "$1" "$3"
}
report_address() {
  k patch pod "$1" --subresource status --type merge -p "{\"status\": {\"podIP\": \"$2\", \"podIPs\": [{\"ip\": \"$2\"}], \"conditions\": [{\"type\": \"Ready\", \"status\": \"True\"}]}}" >/dev/null
}
address_of_pod() { k get pod "$1" -o 'jsonpath={.status.podIP}' | grep .; }

blocks yaml '^settings:' >"$LAB/reach.yaml"
quietly chart install
await 60 reachable
check "by default, a node port is not captured" prints 'elements = . 192.168.1.100 . 10350 }' captured
check "and its route is off" fails_with 'not listed in reach.nodePorts' proxied nodes/edge-a/proxy/reach/ports/9100/metrics
check "without ranges, the notes say that only the routes work" prints relay.reachRanges chart upgrade -f "$LAB/reach.yaml" --set-json 'relay.reachRanges=[]'
check "and still nothing is captured" prints 'elements = . 192.168.1.100 . 10350 }' captured
check "the manual's settings turn it on" chart upgrade -f "$LAB/reach.yaml"
await 60 reachable

EXPORTER=false
[[ -z ${KUBEEDGE_BIN:-} || -z ${NODE_EXPORTER_BIN:-} ]] || EXPORTER=true
COLLECTORS=(--collector.disable-defaults --collector.uname --collector.loadavg)
if [[ -n ${KUBEEDGE_BIN:-} ]]; then
  check "a closed node port fails soon, with the reason" within 5 prints 'port 9100: it is closed.* status 502' direct http://192.168.1.100:9100/metrics
  check "and doctor says so" prints 'warning +reach +port 9100 is refused.*it is closed' doctor edge-a
  if $EXPORTER; then
    for name in edge-a cloud; do start "$name" exporter "$NODE_EXPORTER_BIN" "${COLLECTORS[@]}"; done
  else
    echo node_exporter_build_info 1 | tee "$LAB/edge-a/metrics" >"$LAB/edge-a/index.html"
    start edge-a exporter busybox httpd -f -p 9100 -h "$LAB/edge-a"
  fi
fi
labelled_pod app edge-a 10.79.0.50 '.spec.containers[0].command[2] |= sub("; cat$"; "; nc -ll -p 8081 -e cat")'
APP=$(await 30 address_of_pod app && address_of_pod app)
k expose pod app --port 80 --target-port 8080 >/dev/null

check "a node port at its real address" await 10 prints 'node_exporter_build_info.* status 200' direct http://192.168.1.100:9100/metrics
check "a pod's port at its real address" await 10 prints 'page from edge-a.* status 200' direct "http://$APP:8080/"
check "the API server's node proxy" prints node_exporter_build_info proxied nodes/edge-a:9100/proxy/metrics
check "its pod proxy" prints 'page from edge-a' proxied namespaces/default/pods/app:8080/proxy/
check "its service proxy" await 20 prints 'page from edge-a' proxied namespaces/default/services/app:80/proxy/
check "the route for a node port" prints node_exporter_build_info proxied nodes/edge-a/proxy/reach/ports/9100/metrics
check "the route for a pod's port" prints 'page from edge-a' proxied nodes/edge-a/proxy/reach/pods/default/app/8080/
check "a node port takes no POST" prints 'only GET and HEAD.* status 405' direct -d x http://192.168.1.100:9100/
check "doctor covers both" prints 'reach +port 9100 answers.*reach +port 8080 of pod default/app answers' doctor
check "and helm test the pod" prints 'reach +port 8080 of pod default/app answers' h test edgegate --logs
check "the audit line names the relay, the pod and the port" prints '"claimedSource":"10.77.0.3:[^}]*edgegate-host-relay[^}]*"pod":"app"[^}]*"port":8080' \
  cloud logs deployment/edgegate -c edgegate
account edgegate-host-relay
check "the relay's token gives no exec" prints 'may not create nodes/proxy.* status 403' anonymous cloud \
  'https://192.168.1.100:10350/exec/default/web/main?command=id' -H "Authorization: Bearer $(cat "$LAB/edgegate-host-relay.token")"

echoed() { on cloud sh -c "socat -t 60 - TCP:$APP:8081 <'$LAB/bulk' | sha256sum"; }
bulk_beside_exec() {
  local job
  head -c 100000000 /dev/urandom >"$LAB/bulk"
  echoed >"$LAB/bulk.sum" &
  job=$!
  sleep 3
  within 2 exec_works && kill -0 $job && wait $job && [[ $(cat "$LAB/bulk.sum") == "$(sha256sum <"$LAB/bulk")" ]]
}
check_real "100 MB pass each way with a half-close, beside a responsive exec" bulk_beside_exec
cut_by_a_relay() {
  local job
  on cloud bash -c "exec 3<>/dev/tcp/$APP/8081; timeout 40 cat <&3" &
  job=$!
  sleep 1
  cloud rollout restart daemonset/edgegate-host-relay && rolled_out daemonset/edgegate-host-relay && wait $job
}
check "a relay that stops resets its callers" fails_with 'reset by peer' cut_by_a_relay
labelled_pod closed edge-a 10.79.0.51 '.spec.containers[0].command[2] = "cat"'
CLOSED=$(await 30 address_of_pod closed && address_of_pod closed)
check "a closed pod port fails with the reason" await 10 prints 'the port is closed.* status 502' direct "http://$CLOSED:8080/"
check "and resets a caller that does not speak HTTP" exits_printing 35 'reset by peer' direct "https://$CLOSED:8080/"
labelled_pod on-host edge-a 192.168.1.100 '.spec.hostNetwork = true | .spec.containers[0].ports += [{containerPort: 10350}]'
check "a pod on the host's network" await 30 prints 'page from edge-a' direct http://192.168.1.100:8080/
check "but not edged's port through it" fails_with "edged's own" proxied nodes/edge-a/proxy/reach/pods/default/on-host/10350/pods

# An edge that reports the cloud's addresses as its own and its pod's, within ranges that are too wide.
quietly chart upgrade -f "$LAB/reach.yaml" --set 'relay.reachRanges={10.0.0.0/8,192.168.0.0/16}'
pod_manifest in-cloud cloud | k create -f - >/dev/null
await 60 address_of_pod in-cloud
bare_edge liar "$(address_of_pod in-cloud)" 192.168.7.7
POD_EDIT='.metadata.labels = {"edgegate/reach": "true"} | .spec.containers[0].ports = [{containerPort: 8080}]' pod_manifest lie liar | k create -f - >/dev/null
k create service clusterip outside --tcp 8080 --dry-run=client -o json | jq '.spec.externalIPs = ["10.200.0.7"]' | k create -f - >/dev/null
for address in "$(address_of_pod in-cloud)" 10.77.0.2 10.77.0.99 10.96.0.1 10.200.0.7 172.16.0.9; do
  report_address lie 10.79.9.9
  await 10 prints '10.79.9.9 . 8080' captured
  report_address lie "$address"
  await 10 lacks '10.79.9.9 . 8080' captured
  check "an edge cannot draw $address to itself" lacks "$address . (8080|9100)" captured
done
report_address lie "$APP"
check "an address that two edges share is refused with both names" await 10 prints '\(edge-a, liar\).* status 502' direct "http://$APP:8080/"
k delete pod lie in-cloud --force &>/dev/null
k delete node liar >/dev/null
k label pod app edgegate/reach- >/dev/null
check "without its label, a pod is not captured" await 5 lacks "$APP . 8080" captured

scrapes() { await 60 prints '^1$' prometheus_value "count(node_exporter_build_info{$1})"; }
if $EXPORTER; then
  image exporter lab.invalid/node-exporter:1 '["node_exporter"]' none "$NODE_EXPORTER_BIN"
  for name in edge-a cloud; do import "$name" exporter; done
  leaf secure server-ca /CN=secure serverAuth DNS:secure
  echo "tls_server_config: {cert_file: secure.crt, key_file: secure.key}" >"$PKI/web.yaml"
  # shellcheck disable=SC2016 # for jq
  jq -n '{apiVersion: "apps/v1", kind: "DaemonSet", metadata: {name: "node-exporter"}, spec: {selector: {matchLabels: {app: "exporter"}}, template: {
    metadata: {labels: {app: "exporter", "edgegate/reach": "true"}}, spec: {hostNetwork: true, automountServiceAccountToken: false, containers: [{
      name: "main", image: "lab.invalid/node-exporter:1", args: ($ARGS.positional + ["--web.listen-address=:9101"]), ports: [{name: "metrics", containerPort: 9101}]}]}}}}' \
    --args -- "${COLLECTORS[@]}" | k create -f - >/dev/null
  labelled_pod secure edge-a '' ".spec.volumes = [{name: \"pki\", hostPath: {path: \"$PKI\"}}] | .spec.containers[0] += {image: \"lab.invalid/node-exporter:1\",
    command: [\"node_exporter\", \"--web.config.file=/pki/web.yaml\", \"--web.listen-address=:8080\", \"${COLLECTORS[0]}\"], volumeMounts: [{name: \"pki\", mountPath: \"/pki\"}]}"
  bind prometheus get,list,watch nodes,pods
  account prometheus
  blocks yaml 'kind: ClusterRole' | sed 's/namespace: monitoring/namespace: kubeedge/' | k apply -f - >/dev/null
  { echo 'global: {scrape_interval: 1s}'
    echo 'scrape_configs:'
    blocks yaml job_name | grep -v '^scrape_configs:'
    echo "  - {job_name: secure, scheme: https, tls_config: {ca_file: $PKI/server-ca.crt, server_name: secure},"
    echo '     kubernetes_sd_configs: [{role: pod, selectors: [{role: pod, label: app=secure}]}]}'
  } >"$LAB/prometheus.yaml"
  PROGRAM=$CLIENTS/prometheus/bin/prometheus as_pod cloud prometheus prometheus \
    --config.file "$LAB/prometheus.yaml" --storage.tsdb.path "$LAB/tsdb-reach" --web.listen-address 127.0.0.1:9090
  for name in edge-a cloud; do
    check "Prometheus scrapes node-exporter as a host service on $name" scrapes "job=\"node-exporter\", instance=\"$name\""
    check "and as a DaemonSet" scrapes "job=\"pods\", node=\"$name\""
  done
  check "it scrapes an HTTPS pod, verified" scrapes 'job="secure"'
  check "and the route on the kubelet port, with only the right to reach" scrapes 'job="edge-node-exporter", instance="edge-a"'
  for name in prometheus exporter; do stop cloud "$name"; done
  k delete daemonset/node-exporter {clusterrole,clusterrolebinding}/{lab-prometheus,reach-edges} >/dev/null
else
  skip "Prometheus and node-exporter" "needs NODE_EXPORTER_BIN and KUBEEDGE_BIN"
fi

stop edge-a exporter
k delete service app outside >/dev/null
k delete pods -l 'app in (app, closed, on-host, secure)' --force &>/dev/null
quietly uninstall
