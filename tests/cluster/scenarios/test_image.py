"""The image, on a containerd of the host `cloud`.

It builds the image, which needs Debian's containerd, runc and mmdebstrap. It runs only when it is named.
"""

import pytest

from harness import prints, sh, works

IMAGE = "example.com/edgegate:test"
RUN = "ctr -n k8s.io run --rm --net-host --mount type=tmpfs,src=tmpfs,dst=/tmp"


@pytest.fixture(autouse=True)
def image(undo):
    sh(f"""[[ -d $LAB/cloud/root/var/lib/containerd ]] || private cloud /var/lib/containerd /opt/containerd
      printf '%s\\n' 'version = 2' 'disabled_plugins = ["io.containerd.grpc.v1.cri"]' >$LAB/cloud/containerd.toml
      start cloud containerd containerd --config $LAB/cloud/containerd.toml
      [[ -f $LAB/edgegate.tar ]] || edgegate_archive $BUILD/edgegate $LAB/edgegate.tar {IMAGE}
      await 30 on cloud ctr -n k8s.io images import $LAB/edgegate.tar""")
    # ctr passes the signal on, and then removes the container.
    undo("stop cloud contained")


def test_the_demo():
    prints("hello from edge-a", f"on cloud {RUN} --read-only {IMAGE} demo edgegate demo")


@pytest.mark.parametrize(
    "state",
    ["--read-only --mount type=bind,src=$LAB/cloud/empty-dir,dst=/var/lib/edgegate,options=rbind:rw", ""],
    ids=["read-only", "no-volume"],
)
def test_it_serves_an_edge_as_non_root(state):
    sh(f"""account=$LAB/cloud/account; mkdir -p $account; install -d -m 777 $LAB/cloud/empty-dir
      cp $LAB/cloudcore.token $account/token; cp $PKI/server-ca.crt $account/ca.crt; echo kubeedge >$account/namespace
      stop cloud gateway
      start cloud contained {RUN} {state} --env KUBERNETES_SERVICE_HOST=10.77.0.2 --env KUBERNETES_SERVICE_PORT=6443 \
        --mount type=bind,src=$account,dst=/var/run/secrets/kubernetes.io/serviceaccount,options=rbind:ro {IMAGE} gateway""")
    works("reachable", 40)
    prints("65532", "on cloud ps -o uid= -C edgegate")


@pytest.mark.parametrize("backend", ["nftables", "iptables", "iptables-legacy"])
def test_it_relays(backend):
    # The image's files as root, since this ctr cannot override an image's user.
    sh(f"""[[ -d $LAB/cloud/rootfs ]] || $REPO/docker/assemble $LAB/stripped $LAB/cloud/rootfs $REPO/target/debian/$(dpkg --print-architecture)
      start cloud contained {RUN} --read-only --cap-add CAP_NET_ADMIN --env PATH=/usr/bin:/usr/sbin \
        --mount type=bind,src=$LAB,dst=$LAB,options=rbind:ro --mount type=tmpfs,src=tmpfs,dst=/run \
        --rootfs $LAB/cloud/rootfs relay edgegate relay --kubeconfig $KUBECONFIG --backend {backend}""")
    prints("CN=system:node:edge-a", "certificate_at cloud 192.168.1.100:10351", wait=20)
