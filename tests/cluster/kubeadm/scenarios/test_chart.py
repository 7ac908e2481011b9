"""The README's way from the x509 error to working logs, life with the chart, and its removal."""

import os

import pytest

from harness import REAL, answers_everywhere, fails_with, lacks, logged, prints, sh, unchanged, works

ON_WORKER = os.environ.get("HUB", "cloud") == "cloud"
AUDIT = "cloud logs deployment/edgegate -c edgegate"
ANONYMOUS_LOG = 'on cp curl -sSk --max-time 3 "https://$(address_of $HUB):10003/containerLogs/default/web/main"'
on_worker = pytest.mark.skipif(not ON_WORKER, reason="needs cloudcore on the worker")


@on_worker
def test_before_the_install_doctor_names_the_rule_that_is_missing(not_installed):
    mode = os.environ.get("IPTABLES_MODE", "external")
    fails_with(f"iptables-manager, in .{mode}. mode.* on cp.*Fix: [^\n]*chart", "doctor edge-a", wait=60)


def test_one_command_ends_the_x509_error_and_one_removes_everything(not_installed, undo):
    # With KubeEdge's rule on the control plane too, the fault is the one that people report.
    rule = "OUTPUT -p tcp --dport 10351:10399 -j DNAT --to $(address_of $HUB):10003"
    undo(f"on cp iptables -t nat -D {rule} || true")
    sh(f"start_visitor; set_port edge-a 10351; on cp iptables -t nat -A {rule}")
    fails_with("x509", "k logs web", wait=60)
    sh(f"on cp iptables -t nat -D {rule}")
    answers_everywhere("cloudStream", wait=30)
    if REAL:
        prints("hello", ANONYMOUS_LOG, wait=20)

    with unchanged("cloudcore_state"):
        prints("helm test edgegate", "chart install --wait")
        print("seconds until logs work:", prints("hello from edge-a", "k logs web", wait=5))
        sh("protocol websocket exec_works; protocol spdy exec_works")
        prints("CN=system:node:edge-a,O", "certificate_at cp 192.168.1.100:10350")
        prints("tunnel connected node=edge-a peer=10.77.0.11:", AUDIT)
        answers_everywhere("gateway")
        prints("ok +steering.*ok +edged.*0 of 1 edge nodes have a fault", "h test edgegate --logs", wait=60)
        report = sh("h test edgegate --logs")
        assert (report.count("TEST SUITE"), report.count("edge nodes have a fault")) == (1, 1), report
        # That warning is about cloudcore's own default.
        lacks("warning +(?!secrets| )|BROKEN", "doctor", wait=60)

        prints("edgegate.*v1", "rules; stored")
        prints("pod/edgegate-doctor.*edgegate/holder.*EdgeTunnelUnavailable", "objects; k get nodes -o yaml")
        lacks(".", "files_on_hosts")
        tunnels = sh("tunnels_at_cloud_stream")
        sh("h uninstall edgegate")
        print("seconds until the edge is back on cloudStream:", works(f"has_more_tunnels_than {tunnels}", 15))
        sh("gone")
    if REAL:
        prints("hello", ANONYMOUS_LOG, wait=10)
    lacks("edgegate|EDGEGATE", "rules")
    lacks("edgegate", "objects", wait=30)
    lacks("edgegate/|EdgeTunnel", "k get nodes -o yaml")


def test_only_the_cloud_is_shown_a_nodes_certificate(installed):
    shown = "openssl s_client -connect $(address_of $HUB):10003 -servername edge-a 2>/dev/null | openssl x509 -noout -ext subjectAltName"
    prints("DNS:edge-a", f"start_visitor; on cp nsenter -n -t $(visitor) {shown}")
    prints("outsider.edgegate.invalid", f"on edge-a {shown}")


def test_the_accounts_have_few_rights(installed):
    for account in ("edgegate", "edgegate-host-relay", "edgegate-takeover"):
        may = f"k auth can-i --as system:serviceaccount:kubeedge:{account} -n kubeedge"
        prints(r"\byes$", f"{may} watch nodes")
        for right in (
            "get secrets/casecret",
            "list secrets",
            "create secrets",
            "patch configmaps/edgegate-cloud-nodes",
            "create pods",
            "patch configmaps/cloudcore",
            "get nodes --subresource proxy",
        ):
            fails_with(r"\bno$", f"{may} {right}")
        verdict = "yes" if account == "edgegate-takeover" else "no"
        for right in ("get pods --subresource log", "patch configmaps/edgegate-takeover"):
            prints(rf"\b{verdict}$", f"{may} {right} || true")
    may = "k auth can-i patch secrets/edgegate-certificates-0 -n kubeedge --as system:serviceaccount:kubeedge"
    prints(r"\byes$", f"{may}:edgegate")
    fails_with(r"\bno$", f"{may}:edgegate-host-relay")


def test_cloud_stream_stays_covered_whatever_happens_to_the_relay(installed):
    sh("start_visitor")
    with unchanged("tunnels_at_cloud_stream"):
        for step in (
            "signal_relay $HUB STOP",
            "signal_relay $HUB KILL",
            "cloud delete pods -l app.kubernetes.io/component=relay --grace-period 2 --wait=false",
        ):
            sh(step)
            answers_everywhere("gateway|nobody")
        sh("settled; await 30 exec_works")
    sh("on $HUB nft delete table inet edgegate")
    works("on $HUB nft list chain inet edgegate guard", 3)


def test_with_no_gateway_nobody_answers_and_no_edges_pod_is_dialled(installed, undo):
    # An edge may create pods on itself, and report any address for them.
    labels = '{"app.kubernetes.io/name": "edgegate", "app.kubernetes.io/component": "gateway"}'
    sh(f"start_visitor; pod_manifest impostor edge-a | jq '.metadata.labels = {labels}' | cloud create -f -")
    if not REAL:
        sh("""cloud get pod impostor -o json |
          jq '.status += {podIP: "10.79.0.9", podIPs: [{ip: "10.79.0.9"}], conditions: [{type: "Ready", status: "True"}]}' |
          k replace --raw /api/v1/namespaces/kubeedge/pods/impostor/status -f -""")
    prints("10.79.0", "cloud get endpointslices -l kubernetes.io/service-name=edgegate", wait=60)
    undo("on cp iptables -D OUTPUT -d 10.79.0.0/24 -j REJECT; cloud scale deployment/edgegate --replicas 1")
    with unchanged("tunnels_at_cloud_stream"):
        sh("on cp iptables -A OUTPUT -d 10.79.0.0/24 -j REJECT; cloud scale deployment/edgegate --replicas 0")
        fails_with("BROKEN +relay .*no gateway.s pod", "doctor", wait=60)
        answers_everywhere("nobody", wait=10)
    prints("\n *0 +0 REJECT", "on cp iptables -vnL OUTPUT")
    prints("\n *1 +[0-9]+ REJECT", "! on cp curl -s http://10.79.0.9:10003/; on cp iptables -vnL OUTPUT")
    sh("cloud scale deployment/edgegate --replicas 1")
    works("doctor", 60)


@pytest.mark.extra
def test_a_pooled_connection_hides_no_fault_from_doctor(installed, undo):
    health = "k get --raw /api/v1/nodes/edge-a/proxy/healthz"
    rule = "INPUT -d 127.0.0.1 -p tcp --dport 10250 --syn -j REJECT --reject-with tcp-reset"
    undo(f"on cp iptables -D {rule}")
    # A connection from before the fault keeps its translation.
    sh(f"{health}; on cp iptables -I {rule}; {health}")
    fails_with("BROKEN +redirect", "doctor edge-a")


def test_an_exec_outlives_cloudcores_upgrades_and_restarts(installed, logs_stay_up, undo):
    undo("rm -f $LAB/restarted")
    sh(
        'start cp shell sh -c "{ until [ -e $LAB/restarted ]; do sleep 0.2; done; echo survived; } | kubectl exec -i web -- cat"'
    )
    prints("^1$", "metric streams", wait=10)
    logs_stay_up(2, "upgrade_cloudcore")
    for is_on in ("false", "true"):
        logs_stay_up(2, f"upgrade_cloudcore --set cloudCore.modules.cloudStream.enable={is_on}; replace_cloudcore")
    sh("touch $LAB/restarted")
    logged("cp/shell", "survived")
    prints("^10350$", "port_of edge-a")


@on_worker
def test_an_open_cloud_stream_is_reported(installed, undo):
    def relays_on(selector):
        return f"""cloud patch daemonset edgegate-host-relay --type merge -p '{{"spec":{{"template":{{"spec":{{"nodeSelector":{selector}}}}}}}}}'; settled"""

    undo(relays_on("null"))
    prints("^0$", "metric cloudstream_open", wait=40)
    sh(relays_on('{"kubernetes.io/hostname": "cp"}'))
    sh("on cloud nft delete table inet edgegate; start_edge edge-a")
    fails_with(
        "BROKEN +cloudstream +cloudStream answers at 10.77.0.3:10004.*BROKEN +steering +no ready relay runs on cloud",
        "doctor",
        wait=30,
    )
    if REAL:
        fails_with("holds the tunnel of edge-a", "doctor", wait=30)
    fails_with("cloudstream-open", "h test edgegate --logs")
    prints("^1$", "metric cloudstream_open", wait=40)
    sh(relays_on("null"))
    works("reachable", 20)
