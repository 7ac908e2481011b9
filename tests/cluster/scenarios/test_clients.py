"""Kubernetes' client libraries, and logs over WebSocket."""

import pytest

from harness import REAL, prints, real, sh, works

CLIENTS = {
    "Python": "on cp timeout 20 $CLIENTS/python/bin/python $REPO/tests/clients/python/client.py",
    "JavaScript": "on cp timeout 20 $CLIENTS/node/bin/node $REPO/tests/clients/javascript/client.js",
}


def test_client_go():
    sh("relay; go_test TestClientGo")


@pytest.mark.parametrize("language", CLIENTS)
def test_logs_exec_and_attach(language):
    prints("hello from edge-a", f"{CLIENTS[language]} logs")
    prints(f"typed in {language}", f"{CLIENTS[language]} exec")
    prints(f"typed in {language}", f"{CLIENTS[language]} attach")


@real
@pytest.mark.parametrize("language", CLIENTS)
def test_port_forward(language):
    sh("relay")
    prints("page from edge-a", f"{CLIENTS[language]} port-forward")


@pytest.mark.parametrize("version", ["2", pytest.param("1.1", marks=pytest.mark.extra)])
def test_logs_over_websocket_are_whole(version):
    for last in (1, 165669):
        sh(f"""POD_EDIT='.spec.containers[0].command = ["sh", "-c", "seq {last}; cat"]' pod seq-{last} edge-a""")
    if version == "1.1":
        sh("DISABLE_HTTP2=true apiserver")
    prints("165669", "k logs seq-165669 --tail 1", wait=30)
    sh(f"READS={1000 if REAL else 150} go_test TestWebSocketLogs")
    works(f"""grep containerLogs $LAB/cloud/gateway.log | tail -n 1 | grep '"protocol":"HTTP/{version}"'""", 2)
