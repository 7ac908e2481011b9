"""A real kubelet as the judge, and the programs that expect one.

`kubectl top` needs real KubeEdge and METRICS_SERVER_BIN. The conformance cases need real KubeEdge, CONFORMANCE_BIN
and CONFORMANCE_IMAGE.
"""

from concurrent.futures import ThreadPoolExecutor

from harness import LAB, REAL, needs, prints, sh

# The container `main` logs five lines and serves two ports, `echo` runs cat, and `ended` has exited.
TWIN = """.spec.restartPolicy = "Never" | .spec.containers[0] as $base | .spec.containers = ([
  ["main", "seq 5; echo page >/tmp/index.html; httpd -p 8080 -h /tmp; nc -ll -p 8081 -e cat"], ["echo", "cat"], ["ended", "printf last"]]
  | map($base + {name: .[0], command: ["sh", "-c", .[1]]}))"""
# The comparison has one user for each.
SUBRESOURCES = ["metrics", "stats", "log", "pods", "healthz", "configz", "proxy"]
CONFORMANCE_CASES = [
    "retrieving logs from the container over websockets",
    "remote command execution over websockets",
    "should print the output to logs",
    "will start an ephemeral container in an existing pod",
    "should update the ephemeral containers in an existing pod",
]


def test_an_edge_answers_as_a_kubelet_does_but_for_the_manuals_differences():
    sh("""chart upgrade --set settings.edge.enableLogs=true --set settings.edge.enableConfigz=true; await 60 reachable
      cp $LAB/cp/root/etc/kubernetes/pki/ca.{crt,key} $PKI; ca foreign-ca
      for name in scraper nobody operator; do account $name; done
      for name in scraper nobody; do leaf $name ca /CN=$name clientAuth; done
      bind scraper get nodes/metrics; bind operator get,create nodes/proxy
      leaf foreign foreign-ca /CN=scraper clientAuth; DAYS=0 leaf expired ca /CN=scraper clientAuth
      leaf for-servers ca /CN=scraper serverAuth; leaf nameless ca /O=system:masters clientAuth""")
    for name in SUBRESOURCES:
        sh(f"leaf {name} ca /CN={name} clientAuth; bind {name} get nodes/{name}")
    for pod, node in (("twin-1", "cloud"), ("twin-2", "edge-a")):
        if node == "edge-a" and not REAL:
            sh(f"POD_EDIT='{TWIN}' pod {pod} {node}")
            continue
        sh(f"POD_EDIT='{TWIN}' pod_manifest {pod} {node} | k create -f -")
        sh(f"echo 'a node log' | on {node} tee /var/log/containers/twin.txt")
        prints("last", f"k logs {pod} -c ended", wait=60)
    sh("go_test TestDifferential")


def test_prometheus_discovers_and_scrapes_the_edge_with_no_relabelling(installed):
    (LAB / "prometheus.yaml").write_text(f"""
scrape_configs:
  - job_name: kubelets
    scrape_interval: 1s
    scheme: https
    metrics_path: /metrics/cadvisor
    authorization: {{credentials_file: {LAB}/prometheus.token}}
    tls_config: {{ca_file: {LAB}/pki/server-ca.crt}}
    kubernetes_sd_configs: [{{role: node, kubeconfig_file: {LAB}/prometheus.kubeconfig}}]
""")
    sh("""bind prometheus get,list,watch nodes,nodes/metrics; account prometheus
      start cloud prometheus $CLIENTS/prometheus/bin/prometheus --config.file $LAB/prometheus.yaml \
        --storage.tsdb.path $LAB/tsdb --web.listen-address 127.0.0.1:9090""")
    prints("^[1-9]", """prometheus_value 'count(container_cpu_usage_seconds_total{instance="edge-a"})'""", wait=40)


@needs("KUBEEDGE_BIN", "METRICS_SERVER_BIN")
def test_kubectl_top(installed, undo):
    undo("k delete apiservice v1beta1.metrics.k8s.io")
    sh("source $REPO/tests/cluster/kubeadm/metrics-server.sh; start_metrics_server")
    prints("edge-a +[0-9]+m", "k top node edge-a", wait=90)
    prints("web +[0-9]+m +[0-9]+Mi", "k top pod web", wait=90)


@needs("KUBEEDGE_BIN", "CONFORMANCE_BIN", "CONFORMANCE_IMAGE")
def test_kubernetes_conformance_cases_twenty_times(installed, undo):
    def passes(case):
        run = "on cp timeout 200 $CONFORMANCE_BIN --kubeconfig $KUBECONFIG --ginkgo.no-color"
        prints("1 Passed.* 0 Failed", f"{run} --ginkgo.focus '{case}'")

    # Only the edge has the image, so no case can pass on another node.
    undo("k uncordon cloud")
    sh("on edge-a ctr -n k8s.io images tag --force lab.invalid/busybox:1 $CONFORMANCE_IMAGE; k cordon cloud")
    with ThreadPoolExecutor(len(CONFORMANCE_CASES)) as pool:
        list(pool.map(passes, CONFORMANCE_CASES * 20))
