"""Access rules under the chart: they hold at once, a bad one loosens nothing, and the ways round them are closed."""

import json

import pytest

from harness import LAB, REAL, command_in, fails_with, lacks, logged, prints, real, sh, unchanged, works

UPGRADE = "h upgrade edgegate $CHART --reuse-values"
REFUSED = 'the access rule "shop" does not allow exec'


def rule(**changes):
    whole = {"name": "shop", "nodes": ["edge-a"], "allow": ["logs"], **changes}
    return f"--set-json 'settings.access={json.dumps([{key: it for key, it in whole.items() if it is not None}])}'"


def test_a_rule_holds_at_once_with_no_restart_and_on_a_draining_gateway():
    sh("""chart upgrade --reset-values --set settings.limits.drain=1h; await 60 reachable
      start cp shell sh -c 'sleep 600 | { kubectl exec -i web -- cat; echo "exit $?"; }'""")
    prints("^1$", "metric streams", wait=10)
    old = sh("gateway_pods")
    sh(f"""start cp old kubectl -n kubeedge logs -f {old}
      cloud rollout restart deployment/edgegate; rolled_out deployment/edgegate; await 30 pods_stopping 1; exec_works""")
    with unchanged("cloud get deployment edgegate -o 'jsonpath={.metadata.generation}'"):
        sh(f"{UPGRADE} {rule()}")
    print("seconds until the shell ends:", prints(f"{REFUSED}.*exit 1", "cat $LAB/cp/shell.log", wait=20))
    fails_with(REFUSED, "k exec web -- true")
    logged("cp/old", '"ending":"cut".*does not allow exec')
    prints("hello", "settled; k logs web")
    prints(r"edge-a .* logs\b", "on cp edgegate nodes")


def test_the_chart_refuses_every_rule_that_a_gateway_would(installed):
    for mistake, cause in (
        ({"allow": ["log"]}, 'allows "log", which is no kind'),
        ({"allow": "logs"}, "a list in `allow`"),
        ({"nodes": None}, "covers no node"),
        ({"nodes": "edge-a"}, "a list in `nodes`"),
        ({"nodes": ["*-a"]}, "give a node's name"),
        ({"label": {"site": "plant"}}, 'unknown key "label"'),
        ({"labels": {"site=plant": ""}}, "no Node can have"),
        ({"labels": {"open": False}}, "in quotes"),
    ):
        fails_with(cause, f"{UPGRADE} {rule(**mistake)}")
    for text, cause in (
        ("acess: []", "settings.acess is unknown"),
        (
            "log:\n  level: info\n  access: [{name: shop, nodes: [edge-a], allow: []}]",
            "settings.log holds access rules",
        ),
        ("access: [{name: shop, nodes: [edge-a], allow: []}]\naccess: []", "`access` twice"),
    ):
        (LAB / "text").write_text(text)
        fails_with(cause, f"{UPGRADE} --set-file settings=$LAB/text")


def test_a_gateway_keeps_its_last_good_rules_and_doctor_says_so(installed, undo):
    undo("cloud delete configmap edgegate-access; chart upgrade --reset-values")
    sh(f"{UPGRADE} {rule(nodes=['egde-a'])}")
    prints("warning +access .*cover no node.*shop", "doctor", wait=10)
    sh(f"{UPGRADE} {rule()}")
    fails_with(REFUSED, "k exec web -- true", wait=10)
    sh("cloud get configmap edgegate-access -o yaml | sed 's/- logs/- log/' | cloud replace -f -")
    fails_with("BROKEN +access .*log.* is not one of.*earlier ones stay in force", "doctor", wait=10)
    fails_with(REFUSED, "k exec web -- true")
    sh(f"cloud delete configmap edgegate-access; {UPGRADE}")
    works("doctor", 10)


@real
@pytest.mark.parametrize("protocol", ["websocket", "spdy"])
def test_a_port_forward_to_the_hosts_network_does_not_reach_edged(installed, undo, protocol):
    undo("k delete pod door")
    sh("POD_EDIT='.spec.hostNetwork = true' pod door edge-a")
    forward = f"protocol {protocol} start cp door kubectl port-forward door 18080:8080 18350:10350"
    pods = "on cp curl -sS --max-time 5 http://localhost:18350/pods"
    sh(forward)
    prints("PodList", pods, wait=20)
    sh(f"{UPGRADE} {rule(allow=['logs', 'portForward'])}")
    lacks("PodList", f"{pods} || true", wait=10)
    sh(f"stop cp door; {forward}")
    prints("page from edge-a", "on cp curl -sS http://localhost:18080", wait=20)
    lacks("PodList", f"{pods} || true")
    prints("port 10350 .*a way round the access rule", "cloud logs deployment/edgegate", wait=10)


def test_the_admission_policy_closes_kubectl_debug(installed, undo):
    (LAB / "policy.yaml").write_text(command_in("fleet.md", "ValidatingAdmissionPolicy"))
    undo("k delete -f $LAB/policy.yaml --ignore-not-found; k delete replicaset owned --ignore-not-found")
    undo("k delete pod debugged selecting pinned --ignore-not-found")
    # A copy loses its node's name, and keeps what placed it there. A DaemonSet's pods are pinned by an affinity.
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["edge-a"]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    for name, placing in (("selecting", {"nodeSelector": {"site": "plant"}}), ("pinned", {"affinity": affinity})):
        sh(f"pod_manifest {name} edge-a | jq 'del(.spec.nodeName) | .spec += {json.dumps(placing)}' | k create -f -")
    debug = "k debug --profile general --image lab.invalid/busybox:1 --image-pull-policy Never"
    sh(f"pod debugged edge-a; {UPGRADE} {rule()}; {debug} debugged -c before -- echo past the rule")
    if REAL:
        prints("past the rule", "k logs debugged -c before", wait=60)
    sh("k apply -f $LAB/policy.yaml")
    copies = (f"{source} --copy-to copy" for source in ("debugged --same-node", "selecting", "pinned"))
    for target in ("debugged", "node/edge-a", *copies):
        fails_with("no debugging on this site", f"{debug} {target} -- true", wait=10)
    # Workloads still start there, and the chart's own test pod elsewhere.
    sh("h test edgegate")
    sh("""pod_manifest owned edge-a | jq '{apiVersion: "apps/v1", kind: "ReplicaSet", metadata,
      spec: {selector: {matchLabels: {app: "owned"}}, template: {metadata: {labels: {app: "owned"}}, spec}}}' | k create -f -""")
    prints("pod/owned-", "k get pods -l app=owned -o name", wait=20)
