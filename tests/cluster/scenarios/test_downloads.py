"""A release's programs on the host `cloud`: under real systemd, set up as the manual says, and on arm64.

It needs Debian's systemd-container and qemu-user, and RELEASE_FILES set to the folder with a release's files. It runs
only when it is named.
"""

import os
import re
from pathlib import Path

from harness import LAB, command_in, needs, prints, sh, works

INSIDE = "on cloud nsenter --all --target $(on cloud pgrep -xo systemd)"


pytestmark = needs("RELEASE_FILES")


def download(architecture):
    [archive] = Path(os.environ["RELEASE_FILES"]).glob(f"*-linux-{architecture}.tar.gz")
    return archive


def test_the_arm64_program_and_image_under_emulation():
    root = "$LAB/cloud/arm64"
    sh(f"""rm -rf {root} $LAB/edgegate-*-arm64; tar -xzf {download("arm64")} -C $LAB
      $REPO/docker/debian-root $REPO/target/debian/arm64 arm64
      $REPO/docker/assemble $LAB/edgegate-*-arm64/edgegate {root} $REPO/target/debian/arm64""")
    emulated = f"qemu-aarch64 -L {root} {root}"
    # The emulator has no netlink for packet rules, which nft opens even to print its version.
    prints("iptables v", f"{emulated}/usr/sbin/iptables-legacy --version")
    prints("hello from edge-a", f"on cloud {emulated}/usr/bin/edgegate demo")
    sh(f'forget_certificates; PROGRAM="{emulated}/usr/bin/edgegate" gateway cloud')
    works("reachable && exec_works", 60)
    prints("qemu-aarch64", "readlink $(proc cloud gateway exe)")


def test_the_unit_serves_and_restarts_the_gateway(undo):
    archive = download(sh("dpkg --print-architecture"))
    blocks = command_in("releases.md", "tar -xzf") + command_in("host.md", "systemctl enable")
    placeholders = {
        "edgegate-VERSION-linux-ARCH": archive.name.removesuffix(".tar.gz"),
        "API_SERVER": "10.77.0.2",
        "CA_FILE": sh("echo $PKI/server-ca.crt"),
        "serviceaccount cloudcore": "serviceaccount cloudcore || true",
    }
    (LAB / "install.sh").write_text(re.sub("|".join(placeholders), lambda name: placeholders[name[0]], blocks))

    root = "$LAB/cloud/system"
    sh(f"""mmdebstrap --quiet --variant=essential --include=systemd,passwd,gzip trixie {root}
      cp {archive} {root}/; cp $(command -v kubectl) {root}/usr/bin/; mkdir -p {root}/etc/kubeedge/config
      echo 'modules: {{cloudStream: {{enable: false}}}}' >{root}/etc/kubeedge/config/cloudcore.yaml
      stop cloud gateway
      start cloud system systemd-nspawn --directory {root} --register no --keep-unit --bind-ro $LAB:$LAB:norbind \
        --console pipe --kill-signal SIGKILL --boot""")
    undo(f"stop cloud system; rm -rf --one-file-system {root}")
    prints("running|degraded", f"{INSIDE} systemctl is-system-running || true", wait=60)
    sh(f"{INSIDE} bash -e $LAB/install.sh")
    works("reachable && exec_works", 60)
    prints("^edgegate$", f"{INSIDE} id -nu $(on cloud ps -o uid= -C edgegate)")

    sh(f"{INSIDE} systemctl kill --signal KILL edgegate")
    prints("^1$", f"{INSIDE} systemctl show --value --property NRestarts edgegate", wait=10)
    works("reachable", 30)
    prints("^success$", f"{INSIDE} sh -c 'systemctl stop edgegate; systemctl show --value --property Result edgegate'")
