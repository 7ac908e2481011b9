"""The chart's optional parts, such as monitoring and a change of the rule backend."""

import json

import pytest

from harness import LAB, lacks, prints, sh

OPTIONS = """--set monitoring.serviceMonitor.enabled=true,monitoring.rules.enabled=true,monitoring.dashboard.enabled=true \
  --set settings.certificates.addressRanges=192.168.1.100 --set settings.listen.kubelet=:10013 \
  --set settings.log.level=INFO --set settings.limits.spoolTotal=4G"""


def definition(kind):
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def test_monitoring_and_another_port():
    (LAB / "crds.json").write_text(
        "".join(json.dumps(definition(kind)) for kind in ("ServiceMonitor", "PrometheusRule"))
    )
    sh("k apply -f $LAB/crds.json")
    sh(f"chart upgrade {OPTIONS}; await 30 reachable")
    prints(
        "SUCCESS: [1-9][0-9] rules",
        "cloud get prometheusrule edgegate -o json | jq .spec >$LAB/rules.json; promtool check rules $LAB/rules.json",
    )
    sh(
        r"cloud get configmap edgegate-dashboard -o 'jsonpath={.data.edgegate\.json}' | cmp - $REPO/deploy/monitoring/dashboard.json"
    )

    sh(
        "bind scraper get nodes/metrics; cp $LAB/cp/root/etc/kubernetes/pki/ca.{crt,key} $PKI; leaf scraper ca /CN=scraper clientAuth"
    )
    name = sh("cloud get servicemonitor edgegate -o 'jsonpath={.spec.endpoints[0].port}'")
    port = sh(f"""cloud get service edgegate -o json | jq '.spec.ports[] | select(.name == "{name}").port'""")
    pod = sh("cloud get pods -l app.kubernetes.io/component=gateway -o 'jsonpath={.items[0].status.podIP}'")
    prints(
        "edgegate_kubelet_port 10350",
        f"on cp curl -sSk --cert $PKI/scraper.crt --key $PKI/scraper.key https://{pod}:{port}/metrics",
    )


@pytest.mark.extra
def test_a_change_of_the_rule_program(installed, logs_stay_up):
    for backend in ("iptables", "iptables-legacy", "nftables"):
        logs_stay_up(5, f"chart upgrade --set relay.backend={backend}")
        prints("^gateway$", "who_answers $(address_of $HUB):10004 on edge-a")
        (lacks if backend == "nftables" else prints)("EDGEGATE", "rules", wait=30)
