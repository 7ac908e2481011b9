"""Port-forward, cp, debug, Prometheus, and bearer tokens that the real API server reviews."""

import pytest

from harness import LAB, logged, prints, real, sh, works

NODE = "https://192.168.1.100:10351"


def as_account(name, path, flags=""):
    return f"""anonymous cp '{NODE}{path}' -H "Authorization: Bearer $(cat $LAB/{name}.token)" {flags}"""


def test_the_node_proxy_serves_each_route():
    for path in [
        "healthz",
        "pods",
        "stats/summary",
        "metrics",
        "metrics/cadvisor",
        "metrics/resource",
        "metrics/probes",
    ]:
        sh(f"k get --raw /api/v1/nodes/edge-a/proxy/{path}")
    sh(f"kubelet cp {NODE}/metrics/cadvisor -H 'Accept-Encoding: gzip' -o $LAB/scrape.gz")
    prints("\ncontainer_", "gunzip -c $LAB/scrape.gz")


def test_ten_pages_at_once_through_one_port_forward(protocol):
    sh("relay; start cp forward kubectl port-forward web 18080:8080")
    logged("cp/forward", "Forwarding")
    fetch = "for _ in {1..10}; do curl -sS --max-time 10 http://127.0.0.1:18080/ & done; wait"
    assert sh(f"on cp bash -c '{fetch}'").splitlines() == ["page from edge-a"] * 10


@real
def test_kubectl_cp_both_ways(protocol):
    sh("""head -c 3000000 /dev/urandom >$LAB/sent
      k cp $LAB/sent web:/tmp/copy; k cp web:/tmp/copy $LAB/returned; cmp $LAB/sent $LAB/returned""")


@real
def test_kubectl_debug_with_an_ephemeral_container():
    sh("""pod patient edge-a
      k debug patient --image lab.invalid/busybox:1 --image-pull-policy Never --profile general -c debugger -i --attach=false -- sh""")
    works("k exec patient -c debugger -- true", 30)
    prints(r"(?m)^42$", """{ sleep 1; echo "expr 6 '*' 7"; sleep 1; } | k attach -i patient -c debugger""")


def test_a_token_gets_what_its_rights_name_and_no_more():
    sh("account scraper; bind scraper get nodes/metrics; account reader; bind reader get nodes/proxy")
    prints("status 200$", as_account("scraper", "/metrics/resource"))
    prints("status 401", f"anonymous cp {NODE}/metrics -H 'Authorization: Bearer nonsense'")
    for path in ("/pods", "/stats/summary", "/containerLogs/default/web/main"):
        prints("^edgegate: .*status 403$", as_account("scraper", path))
    prints("hello from edge-a", as_account("reader", "/containerLogs/default/web/main"))
    upgrade = "-H 'Connection: Upgrade' -H 'Upgrade: websocket'"
    prints("may not create.*status 403", as_account("reader", "/exec/default/web/main?command=id&output=1", upgrade))


@real
def test_of_a_thousand_scrapes_those_not_cancelled_are_whole():
    flags = "-sS --max-time 60 --cacert $PKI/server-ca.crt --cert $PKI/admin.crt --key $PKI/admin.key"
    prints(
        "^900 200 0$",
        f"""on cp bash -c 'for _ in {{1..100}}; do curl "$@" 2>/dev/null | head -c 1 >/dev/null; done' - {flags} {NODE}/metrics/cadvisor &
        on cp curl {flags} --parallel --parallel-max 9 -o /dev/null -w '%{{http_code}} %{{exitcode}}\\n' '{NODE}/metrics/cadvisor?n=[1-900]' 2>/dev/null | sort | uniq -c
        wait""",
    )
    prints("^0$", "metric streams", wait=10)


@pytest.mark.extra
def test_prometheus_scrapes_an_edge_and_the_gateway(undo):
    (LAB / "prometheus.yaml").write_text(f"""
global: {{scrape_interval: 1s}}
scrape_configs:
  - job_name: cadvisor
    scheme: https
    metrics_path: /metrics/cadvisor
    authorization: {{credentials_file: {LAB}/prometheus.token}}
    tls_config: {{ca_file: {LAB}/pki/server-ca.crt}}
    static_configs: [{{targets: ["192.168.1.100:10351"]}}]
  - {{job_name: edgegate, static_configs: [{{targets: ["127.0.0.1:10005"]}}]}}
""")
    undo("undnat cloud")
    sh("""account prometheus; bind prometheus get nodes/metrics; dnat cloud
      start cloud prometheus prometheus --config.file $LAB/prometheus.yaml --storage.tsdb.path $LAB/tsdb --web.listen-address 127.0.0.1:9090""")
    prints("^[1-9]", "prometheus_value 'count(container_cpu_usage_seconds_total)'", wait=40)
    prints("^1$", "prometheus_value edgegate_tunnels", wait=10)
