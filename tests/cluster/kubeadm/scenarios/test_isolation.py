"""With the chart's defaults, rights to one node or one namespace reach no further."""

import pytest

from harness import lacks, prints, sh, works

LAST_LINE = "cloud logs deployment/edgegate -c edgegate --tail 1"


def test_a_service_on_an_edges_address_takes_nothing(installed):
    sh(
        """jq -n '{apiVersion: "v1", kind: "Service", metadata: {name: "squatter"}, spec: {externalIPs: ["192.168.1.100"], ports: [{port: 10350}]}}' | k create -f -"""
    )
    prints("default/squatter", "on cp iptables-save", wait=20)
    sh("exec_works")


@pytest.mark.parametrize("address", [pytest.param("192.168.2.100", marks=pytest.mark.extra), "192.168.1.100"])
def test_one_nodes_proxy_gives_no_port_forward_to_another(installed, address):
    sh(f"only_edge_a get,create; edge edge-b 12 {address}; pod web-b edge-b")
    works("reachable web-b", 60)
    prints('"node":"edge-b"', LAST_LINE, wait=5)
    prints("status 101", "upgrade_via_edge_a POST portForward/default/web", status=28, wait=20)
    # The simulated edge answers for any pod, so the audit log is the judge.
    for method in ("GET", "POST"):
        sh(f"upgrade_via_edge_a {method} portForward/default/web-b || true")
        prints('"pod":"web-b"[^}]*"route":"portForward"', LAST_LINE, wait=5)
        lacks('"node":"edge-b"', LAST_LINE)
    assert (sh("port_of edge-a") != sh("port_of edge-b")) == (address == "192.168.1.100")
    sh("remove_edge edge-b")
    prints("^10350$", "port_of edge-a", wait=20)
