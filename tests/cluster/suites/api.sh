# shellcheck shell=bash
# The rest of the kubelet API, and bearer tokens, with no settings file and so no CA key.

gateway cloud
await 30 reachable
NODE=https://192.168.1.100:10351

for path in healthz pods stats/summary metrics metrics/{cadvisor,resource,probes}; do
  check "the node proxy serves /$path" k get --raw "/api/v1/nodes/edge-a/proxy/$path"
done
gzipped() { kubelet cp "$NODE/metrics/cadvisor" -H 'Accept-Encoding: gzip' -o "$LAB/scrape.gz" && gunzip -c "$LAB/scrape.gz" | grep -c ^container_; }
check "gzip passes through" gzipped
for path in debug/pprof/ run/default/web/main checkpoint/default/web/main; do
  check "/$path is refused, even to the API server" prints 'never served.*status 403' kubelet cp "$NODE/$path"
done

ten_pages() {
  start cp forward kubectl port-forward web 18080:8080
  await 10 grep -q Forwarding "$LAB/cp/forward.log"
  on cp bash -c 'for _ in {1..10}; do curl -sS --max-time 10 http://127.0.0.1:18080/ & done; wait' | sort | uniq -c
  stop cp forward
}
copies() {
  head -c 3000000 /dev/urandom >"$LAB/sent"
  k cp "$LAB/sent" web:/tmp/copy && k cp web:/tmp/copy "$LAB/returned" && cmp "$LAB/sent" "$LAB/returned"
}
relay
for each in websocket spdy; do
  check "$each: ten pages at once through one port-forward" prints '^ +10 page from edge-a$' protocol "$each" ten_pages
  check_real "$each: kubectl cp, both ways" protocol "$each" copies
done
stop cp relay
await 30 reachable
debugs() {
  pod patient edge-a
  k debug patient --image lab.invalid/busybox:1 --image-pull-policy Never --profile general -c debugger -i --attach=false -- sh
  await 30 k exec patient -c debugger -- true
  { sleep 1; echo "expr 6 '*' 7"; sleep 1; } | k attach -i patient -c debugger
  k delete pod patient --force
}
check_real "kubectl debug with an ephemeral container" prints $'\n42\n' debugs

account scraper
k create clusterrole scraper --verb get --resource nodes/metrics --dry-run=client -o json | k apply -f - >/dev/null
k create clusterrolebinding scraper --clusterrole scraper --serviceaccount kubeedge:scraper --dry-run=client -o json | k apply -f - >/dev/null
scraper() { anonymous cp "$NODE$1" -H "Authorization: Bearer $(cat "$LAB/scraper.token")" "${@:2}"; }
check "a metrics token scrapes" prints 'status 200$' scraper /metrics/resource
check "a bad token is 401" prints 'status 401' anonymous cp "$NODE/metrics" -H 'Authorization: Bearer nonsense'
for path in /pods /stats/summary /containerLogs/default/web/main /metrics/../pods /metrics/%2e%2e/pods /metrics%2f..%2fpods //pods; do
  check "a metrics token is not served $path" prints '^edgegate: .*status 40[34]$' scraper "$path"
done

account reader
k create clusterrole reader --verb get --resource nodes/proxy --dry-run=client -o json | k apply -f - >/dev/null
k create clusterrolebinding reader --clusterrole reader --serviceaccount kubeedge:reader --dry-run=client -o json | k apply -f - >/dev/null
reader() { anonymous cp "$NODE$1" -H "Authorization: Bearer $(cat "$LAB/reader.token")" "${@:2}"; }
check "get nodes/proxy reads logs" prints 'hello from edge-a' reader /containerLogs/default/web/main
check "get nodes/proxy runs no command over WebSocket" prints 'may not create.*status 403' \
  reader '/exec/default/web/main?command=id&output=1' -H 'Connection: Upgrade' -H 'Upgrade: websocket'

# Every tenth caller hangs up after the first byte.
thousand_scrapes() {
  local url=$NODE/metrics/cadvisor flags=(-sS --max-time 60 --cacert "$PKI/server-ca.crt" -H "Authorization: Bearer $(cat "$LAB/scraper.token")")
  on cp bash -c 'for _ in {1..100}; do curl "$@" 2>/dev/null | head -c 1 >/dev/null; done' - "${flags[@]}" "$url" &
  on cp curl "${flags[@]}" --parallel --parallel-max 9 -o /dev/null -w '%{http_code} %{exitcode}\n' "$url?n=[1-900]" 2>/dev/null | sort | uniq -c
  wait
}
check "of 1,000 scrapes, the 900 not cancelled are whole" prints '^ +900 200 0$' thousand_scrapes
check "open streams return to zero" await 10 prints '^0$' metric streams

cat >"$LAB/prometheus.yaml" <<YAML
scrape_configs:
  - job_name: cadvisor
    scrape_interval: 1s
    scheme: https
    metrics_path: /metrics/cadvisor
    authorization: {credentials_file: $LAB/scraper.token}
    tls_config: {ca_file: $PKI/server-ca.crt}
    static_configs: [{targets: ["192.168.1.100:10351"]}]
  - job_name: edgegate
    scrape_interval: 1s
    static_configs: [{targets: ["127.0.0.1:10005"]}]
YAML
dnat cloud
start cloud prometheus prometheus --config.file "$LAB/prometheus.yaml" --storage.tsdb.path "$LAB/tsdb" --web.listen-address 127.0.0.1:9090
check "Prometheus scrapes cAdvisor with a token and verification on" await 40 prints '^[1-9]' prometheus_value 'count(container_cpu_usage_seconds_total)'
check "Prometheus scrapes the gateway" await 10 prints '^1$' prometheus_value edgegate_tunnels
stop cloud prometheus
undnat cloud
