# shellcheck shell=bash
# A real kubelet as the judge, and the programs that expect one.
#   METRICS_SERVER_BIN=FILE   metrics-server
#   CONFORMANCE_BIN=FILE      a test binary with Kubernetes' node conformance cases

quietly chart install --set settings.edge.enableLogs=true --set settings.edge.enableConfigz=true
await 60 reachable

cp "$LAB"/cp/root/etc/kubernetes/pki/ca.{crt,key} "$PKI"
ca foreign-ca
for name in scraper nobody operator; do account $name; done
for name in scraper nobody metrics stats log pods healthz configz proxy; do leaf $name ca /CN=$name clientAuth; done
for name in metrics stats log pods healthz configz proxy; do bind $name get nodes/$name; done
bind scraper get nodes/metrics
bind operator get,create nodes/proxy
leaf foreign foreign-ca /CN=scraper clientAuth
DAYS=0 leaf expired ca /CN=scraper clientAuth
leaf for-servers ca /CN=scraper serverAuth
leaf nameless ca /O=system:masters clientAuth

# The container `main` logs five lines and serves two ports, `echo` runs cat, and `ended` has exited.
# shellcheck disable=SC2016 # for jq
TWIN='.spec.restartPolicy = "Never" | .spec.containers[0] as $base | .spec.containers = ([
  ["main", "seq 5; echo page >/tmp/index.html; httpd -p 8080 -h /tmp; nc -ll -p 8081 -e cat"], ["echo", "cat"], ["ended", "printf last"]]
  | map($base + {name: .[0], command: ["sh", "-c", .[1]]}))'
POD_EDIT=$TWIN pod_manifest twin-1 cloud | k create -f - >/dev/null
await 60 prints last k logs twin-1 -c ended
echo 'a node log' | on cloud tee /var/log/containers/twin.txt >/dev/null
if [[ -n ${KUBEEDGE_BIN:-} ]]; then
  POD_EDIT=$TWIN pod_manifest twin-2 edge-a | k create -f - >/dev/null
  await 60 prints last k logs twin-2 -c ended
  echo 'a node log' | on edge-a tee /var/log/containers/twin.txt >/dev/null
else
  POD_EDIT=$TWIN pod twin-2 edge-a
fi
check "an edge answers as a kubelet does, but for the differences in the manual" go_test TestDifferential

bind prometheus get,list,watch nodes,nodes/metrics
account prometheus
cat >"$LAB/prometheus.yaml" <<YAML
scrape_configs:
  - job_name: kubelets
    scrape_interval: 1s
    scheme: https
    metrics_path: /metrics/cadvisor
    authorization: {credentials_file: $LAB/prometheus.token}
    tls_config: {ca_file: $PKI/server-ca.crt}
    kubernetes_sd_configs: [{role: node, kubeconfig_file: $LAB/prometheus.kubeconfig}]
YAML
start cloud prometheus "$CLIENTS/prometheus/bin/prometheus" --config.file "$LAB/prometheus.yaml" --storage.tsdb.path "$LAB/tsdb" --web.listen-address 127.0.0.1:9090
check "Prometheus discovers the edge and scrapes it, with no relabelling" \
  await 40 prints '^[1-9]' prometheus_value 'count(container_cpu_usage_seconds_total{instance="edge-a"})'
stop cloud prometheus

if [[ -n ${METRICS_SERVER_BIN:-} && -n ${KUBEEDGE_BIN:-} ]]; then
  # shellcheck source=tests/cluster/kubeadm/metrics-server.sh
  source "$REPO/tests/cluster/kubeadm/metrics-server.sh"
  start_metrics_server
  check "kubectl top node shows the edge" await 90 prints $'edge-a +[0-9]+m' k top node edge-a
  check "kubectl top pod shows its pod" await 90 prints 'web +[0-9]+m +[0-9]+Mi' k top pod web
  stop_metrics_server
else
  skip "metrics-server" "needs METRICS_SERVER_BIN and KUBEEDGE_BIN"
fi

CASES=('retrieving logs from the container over websockets' 'remote command execution over websockets' 'should print the output to logs'
  'will start an ephemeral container in an existing pod' 'should update the ephemeral containers in an existing pod')
conformance_case() {
  prints '1 Passed.* 0 Failed' on cp timeout 200 "$CONFORMANCE_BIN" --kubeconfig "$KUBECONFIG" --ginkgo.no-color --ginkgo.focus "$1"
}
# conforms ROUNDS: the cases of one round run side by side
conforms() {
  local round name job jobs status=0
  for round in $(seq "$1"); do
    jobs=()
    for name in "${CASES[@]}"; do conformance_case "$name" & jobs+=($!); done
    for job in "${jobs[@]}"; do wait "$job" || status=1; done
    ((status == 0)) || { echo "round $round failed"; return 1; }
  done
}
if [[ -n ${CONFORMANCE_BIN:-} && -n ${KUBEEDGE_BIN:-} ]]; then
  # Only the edge has the image, so no case can pass on another node.
  on edge-a ctr -n k8s.io images tag --force lab.invalid/busybox:1 "${CONFORMANCE_IMAGE:?set it to the name that those cases give busybox}" >/dev/null
  k cordon cloud >/dev/null
  check "Kubernetes' conformance cases for logs, exec and ephemeral containers, twenty times" conforms 20
  k uncordon cloud >/dev/null
else
  skip "Kubernetes' conformance cases" "needs CONFORMANCE_BIN and KUBEEDGE_BIN"
fi

k delete pods twin-1 twin-2 --force &>/dev/null
k delete clusterroles,clusterrolebindings -l lab=bound >/dev/null
quietly uninstall
