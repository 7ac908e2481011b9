"""The lab, and what makes scenarios independent: each leaves the lab as it found it."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pytest

from harness import HERE, LAB, panics, sh, shell

# The services that a lab starts with, in order, and how each is started again.
STANDING = {
    "cp/apiserver": "apiserver",
    "cp/controllers": "controllers",
    "cloud/cloudcore": "cloudcore cloud",
    "cp/iptablesmanager": "dnat cp",
    "cloud/gateway": "gateway cloud",
    "edge-a/edge": "start_edge edge-a",
}
KINDS = "nodes,pods,services,daemonsets,endpointslices,roles,rolebindings,clusterroles,clusterrolebindings"
# What Helm or a controller has made is theirs to remove.
OWN_OBJECTS = f"""k get {KINDS} -A -l 'app.kubernetes.io/managed-by!=Helm' --no-headers -o \
  custom-columns=A:.metadata.namespace,B:.kind,C:.metadata.name,D:.metadata.ownerReferences[0].kind |
  awk '$4 == "<none>" {{ sub("<none>", "default", $1); print "-n", $1, $2 "/" $3 }}'"""


@dataclass
class Inventory:
    services: dict[str, str]
    hosts: set[str]
    objects: set[str]

    @staticmethod
    def take() -> "Inventory":
        return Inventory(
            dict(line.split() for line in sh("services").splitlines()),
            {path.parent.name for path in LAB.glob("*/pid")},
            set(sh(OWN_OBJECTS).splitlines()),
        )

    def restore(self) -> None:
        now = Inventory.take()
        for host in now.hosts - self.hosts:
            sh(f"remove_host {host}; rm -rf --one-file-system $LAB/{host}")
        # Relays go last, because one that stops waits for the connections that it carries.
        for service in sorted(now.services.keys() - self.services.keys(), key=lambda it: it.endswith("/relay")):
            host, name = service.split("/")
            # A relay removes its rules only when it stops in order.
            sh(f"{'stop' if name == 'relay' else 'abort'} {host} {name}")
        by_namespace: dict[str, list[str]] = {}
        for line in now.objects - self.objects:
            namespace, name = line.rsplit(" ", 1)
            by_namespace.setdefault(namespace, []).append(name)
        for namespace, names in by_namespace.items():
            sh(f"k delete --ignore-not-found --force {namespace} {' '.join(names)}")
        for service, start in STANDING.items():
            if self.services.get(service) not in (None, now.services.get(service)):
                sh(start)


@pytest.fixture(scope="session", autouse=True)
def lab(request: pytest.FixtureRequest) -> Iterator[None]:
    """Uses the lab that is up, or else brings one up for this run."""
    if os.geteuid() != 0:
        pytest.exit("The cluster tests make network namespaces, so they need root.", 1)
    if request.session.items[0].path.is_relative_to(HERE / "kubeadm"):
        shell.library = HERE / "kubeadm/lab.sh"
    if LAB.exists():
        yield
        return
    try:
        sh("up")
        yield
    finally:
        sh("down")


@pytest.fixture(autouse=True)
def undo() -> Iterator[Callable[[str], None]]:
    """Takes scripts to run after the scenario, last first.

    New hosts, services and objects go by themselves, and standing services return.
    """
    before = Inventory.take()
    earlier = panics()
    scripts: list[str] = []
    yield scripts.append
    if "cloud/gateway" in before.services:
        print(sh("grep -v '^{' $LAB/cloud/gateway.log | tail -n 15 || true"))
    try:
        for script in reversed(scripts):
            sh(script)
    finally:
        # A host that is removed takes its logs along.
        seen = panics()
        before.restore()
    assert not (seen | panics()) - earlier


@pytest.fixture(params=["websocket", "spdy"])
def protocol(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Runs a scenario with each of the two protocols that kubectl speaks."""
    is_on = str(request.param == "websocket").lower()
    monkeypatch.setenv("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", is_on)
    monkeypatch.setenv("KUBECTL_PORT_FORWARD_WEBSOCKETS", is_on)
