"""From a release to a working exec, through real registries on loopback, with the manual's commands as written.

It publishes the build under test, since compiling as `scripts/release` does would take too long.
It needs `scripts/setup publish`.
"""

import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager

import pytest

from harness import LAB, command_in, fails_with, lacks, prints, sh, works

CHECKOUT = LAB / "checkout"
DIST = LAB / "dist"
COMMIT = f"git -C {CHECKOUT} -c user.name=lab -c user.email=lab@lab.invalid commit -q"
IMAGES = (
    """cloud get pods -l app.kubernetes.io/name=edgegate -o json | jq -r '.items[].spec.containers[].image' | sort -u"""
)
VERIFY_OLD_FORMAT = "cosign verify --key $LAB/cosign.pub --insecure-ignore-tlog --new-bundle-format=false"


@contextmanager
def registry(name):
    """One registry with TLS, at the same address on this machine's loopback and on each cloud host's."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    tls = {"certificate": f"{LAB}/registry.crt", "key": f"{LAB}/registry.key"}
    storage = {"filesystem": {"rootdirectory": f"{LAB}/{name}"}}
    settings = LAB / f"{name}.json"
    settings.write_text(json.dumps({"version": 0.1, "storage": storage, "http": {"addr": address, "tls": tls}}))
    sh(f"""mkdir -p $LAB/registries/{address}
      printf '[host."https://{address}"]\\nca = "%s"\\n' $LAB/registry.crt >$LAB/registries/{address}/hosts.toml
      for host in cp cloud; do start $host {name} docker-registry serve {settings}; done""")
    with subprocess.Popen(
        ["docker-registry", "serve", settings], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as own:
        try:
            works(
                f"for at in '' 'on cp' 'on cloud'; do $at curl -fsS --cacert $LAB/registry.crt https://{address}/v2/; done",
                20,
            )
            yield address
        finally:
            own.kill()
            sh(f"for host in cp cloud; do stop $host {name} KILL; done; rm -rf $LAB/{name}")


@pytest.fixture(autouse=True)
def checkout(not_installed, monkeypatch, undo):
    """A clean copy of the working tree, a signing key, and the registries' certificate."""
    undo("! h status edgegate || uninstall")
    monkeypatch.setenv("COSIGN_PASSWORD", "for the test")
    monkeypatch.setenv("COSIGN_KEY", f"{LAB}/cosign.key")
    monkeypatch.setenv("PATH", f"{sh('echo $REPO')}/target/tools-publish/bin:{os.environ['PATH']}")
    sh(f"""rm -rf {CHECKOUT} $LAB/cosign.*; mkdir {CHECKOUT}
      (cd $REPO; git ls-files -z | xargs -0 cp --parents --no-dereference -t {CHECKOUT})
      mkdir {CHECKOUT}/target; ln -s -t {CHECKOUT}/target $REPO/target/{{debian,tools-publish}}
      git -C {CHECKOUT} init -q; git -C {CHECKOUT} add .; {COMMIT} -m first
      cd $LAB; cosign generate-key-pair
      openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=registry \
        -addext subjectAltName=IP:127.0.0.1 -keyout registry.key -out registry.crt
      cat /etc/ssl/certs/ca-certificates.crt registry.crt >trusted.crt""")
    monkeypatch.setenv("SSL_CERT_FILE", f"{LAB}/trusted.crt")


def release(address, status=0):
    script = f"""mkdir -p $LAB/binaries; strip -o $LAB/binaries/$(dpkg --print-architecture) $BUILD/edgegate
      rm -rf {DIST}; {CHECKOUT}/release/publish {address} $LAB/binaries {DIST}"""
    return sh(script, status)


def image_of(printed):
    return re.search(r"(?m)^Image: (\S+)", printed)[1]


def manual(page, words, folder=LAB, **placeholders):
    """Runs a code block of the manual on the control plane's host."""
    block = re.sub(rf"\b({'|'.join(placeholders)})\b", lambda name: placeholders[name[0]], command_in(page, words))
    (LAB / "manual.sh").write_text(block)
    return f"cd {folder}; on cp env HOME=$LAB bash -e $LAB/manual.sh"


def runs(image):
    sh("settled; await 60 exec_works")
    assert sh(IMAGES) == image


def test_install_verify_upgrade_and_roll_back():
    with registry("public") as address:
        first = image_of(release(address))
        version = re.search(r"edgegate:(.*)@", first)[1]
        verify = manual("releases.md", "cosign verify", DIST, REGISTRY=address, VERSION=version)
        prints(f"Verified OK.*edgegate-{version}.tgz: OK", f"cp $LAB/cosign.pub {DIST}; {verify}")
        # Kyverno and older Flux find a signature only under this tag.
        for name in ("edgegate", "charts/edgegate"):
            prints(
                r'"sha256-\w+\.sig"', f"on cp curl -sS --cacert $LAB/registry.crt https://{address}/v2/{name}/tags/list"
            )
            sh(f"on cp env HOME=$LAB {VERIFY_OLD_FORMAT} {address}/{name}:{version}")
        fails_with("FAILED", f"echo >>{DIST}/edgegate-krew.yaml; {verify}")
        prints("libc6.*nftables", f"jq -r '.components[].name' {DIST}/*-$(dpkg --print-architecture).cdx.json")
        fails_with("(?i)signature", f"cd {DIST}; rm cosign.pub; cosign generate-key-pair; {verify}")

        sh(manual("install.md", "helm install edgegate oci://REGISTRY", REGISTRY=address))
        runs(first)
        prints("containerd/", "cat $LAB/cloud/public.log")

        sh(f"{COMMIT} --allow-empty -m 'the same version'")
        assert "Raise the version" in release(address, 1)
        sh(
            f"""cd {CHECKOUT}; sed -i '/^name = "edgegate"$/{{n; s/".*"/"99.0.0"/}}' Cargo.toml Cargo.lock; {COMMIT} -am second"""
        )
        second = image_of(release(address))
        assert second.split("@")[1] != first.split("@")[1]
        sh(manual("install.md", "--reset-then-reuse-values", REGISTRY=address, VERSION="99.0.0"))
        runs(second)
        sh("h rollback edgegate")
        runs(first)
        upgrade = f"h upgrade edgegate oci://{address}/charts/edgegate --reuse-values --dry-run=client"
        prints(re.escape(second), upgrade)


@pytest.mark.extra
def test_a_second_build_is_the_same_and_installs_from_another_registry():
    with registry("public") as address:
        printed = release(address)
        sums = (DIST / "SHA256SUMS").read_text()
        again = release(address)
        assert (DIST / "SHA256SUMS").read_text() == sums
        assert re.findall("@sha256:.*", again)[-2:] == re.findall("@sha256:.*", printed)[-2:]
    version = re.search(r"edgegate:(.*)@", image_of(printed))[1]
    with registry("private") as own:
        sh(manual("install.md", "skopeo copy", DIST, OWN_REGISTRY=own, VERSION=version))
        runs(image_of(printed).replace(address, own))
        lacks(address, "h get manifest edgegate")
