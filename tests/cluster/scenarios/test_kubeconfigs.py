"""Kubeconfigs and environments that kubectl accepts. Each check shows that kubectl does."""

import json

import pytest

from harness import LAB, fails_with, prints, sh

VARIANT = "on cp env KUBECONFIG=$LAB/variant"


def variant(edit):
    """Writes the administrator's kubeconfig, changed by a jq filter."""
    sh(f"""jq --arg pki $PKI --arg ca "$(base64 $PKI/server-ca.crt)" \
      'def user: .users[0].user; def cluster: .clusters[0].cluster; {edit}' $KUBECONFIG >$LAB/variant""")


def is_accepted(environment="", wait=0):
    prints("edge-a", f"{VARIANT} {environment} kubectl get node edge-a", wait=wait)
    prints("ok +node +an edge node", f"{VARIANT} {environment} edgegate doctor edge-a")


def is_explained(pattern):
    fails_with(pattern, f"{VARIANT} edgegate doctor edge-a")


def version_1_identity(key):
    # OpenSSL 3.2 always adds extensions, so this takes the system's own, which may be older.
    sh(f"""openssl req -new -newkey {key} -nodes -keyout $PKI/v1.key -subj /O=system:masters/CN=admin 2>/dev/null |
      command -p openssl x509 -req -CA $PKI/client-ca.crt -CAkey $PKI/client-ca.key -days 1 -out $PKI/v1.crt""")
    variant('user = {"client-certificate": ($pki + "/v1.crt"), "client-key": ($pki + "/v1.key")}')


def test_an_x509_v1_client_certificate():
    version_1_identity("rsa:2048")
    if "Version: 1 " not in sh("openssl x509 -in $PKI/v1.crt -noout -text"):
        pytest.skip("this openssl no longer makes one")
    is_accepted()


def test_ways_of_writing_the_file():
    for edit in (
        'cluster += {"certificate-authority-data": "", "proxy-url": "", "tls-server-name": ""} | user += {token: "", tokenFile: ""}',
        'cluster |= {server, "certificate-authority": "", "certificate-authority-data": $ca}',
        'cluster."certificate-authority" = $pki + "/apiserver.crt"',
        'cluster |= {server, "insecure-skip-tls-verify": true}',
    ):
        variant(edit)
        is_accepted()
    sh(r"{ printf '\xef\xbb\xbf'; kubectl config view --raw | sed 's/$/\r/'; } >$LAB/variant")
    is_accepted()
    is_accepted("KUBECONFIG=$LAB/nothing:$LAB/variant")


def test_proxies():
    variant(".")
    is_accepted("HTTPS_PROXY=http://127.0.0.1:3128 NO_PROXY=10.77.0.2")
    is_accepted("https_proxy=127.0.0.1:3128 'no_proxy=<local>, 10.77.0.0/16,'")
    (LAB / "proxy").write_text(r"""while read -r line && [ "${#line}" -gt 1 ]; do :; done
printf 'HTTP/1.1 200 OK\r\n\r\n'
exec socat - TCP:10.77.0.2:6443
""")
    sh('start cp proxy socat TCP-LISTEN:3128,bind=127.0.0.1,fork,reuseaddr "EXEC:sh $LAB/proxy"')
    behind = 'cluster += {server: "https://behind.invalid:6443", "tls-server-name": "10.77.0.2"}'
    variant(behind)
    is_accepted("HTTPS_PROXY=http://127.0.0.1:3128", wait=5)
    variant(f'{behind} | cluster."proxy-url" = "http://127.0.0.1:3128"')
    is_accepted("'NO_PROXY=*'")


def test_credential_plugins():
    def plugin(command, last):
        variant(
            f'user = {{exec: {{apiVersion: "{version}", command: "{command}", args: ["{LAB}/credential", "{last}"]}}}}'
        )

    version = "client.authentication.k8s.io/v1beta1"
    version_1_identity("rsa:2048")
    status = {"clientCertificateData": sh("cat $PKI/v1.crt"), "clientKeyData": sh("cat $PKI/v1.key")}
    (LAB / "credential").write_text(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))
    plugin("cat", "/dev/null")
    is_accepted()
    plugin("cat", LAB / "nothing")
    is_explained(r"credential plugin failed \(exit status: 1\); run that command by hand to see why$")
    plugin("no-such-plugin", "-")
    is_explained("cannot be started.*install it")


def test_mistakes_are_named():
    version_1_identity("rsa:1024")
    is_explained("RSA of 2048 bits.*kubectl proxy")
    variant('del(."current-context")')
    is_explained("use-context")
    variant('cluster."certificate-authority" = $pki + "/client-ca.crt"')
    is_explained("invalid peer certificate.*certificate-authority")
