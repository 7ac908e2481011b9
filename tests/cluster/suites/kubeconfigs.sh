# shellcheck shell=bash
# Kubeconfigs and environments that kubectl accepts. Each check shows that kubectl does.

VARIANT=$LAB/variant.kubeconfig
# variant JQ_FILTER [JQ_ARGUMENT...]: the administrator's kubeconfig, changed
variant() { jq "${@:2}" "def user: .users[0].user; def cluster: .clusters[0].cluster; $1" "$KUBECONFIG" >"$VARIANT"; }
with_variant() { on cp env KUBECONFIG="$VARIANT" "$@"; }
# works [VARIABLE=VALUE...]
works() { with_variant "$@" kubectl get node edge-a && prints 'ok +node +an edge node' with_variant "$@" edgegate doctor edge-a; }
# explained PATTERN: kubectl's verdict aside, the message names the cause
explained() { fails_with "$1" with_variant edgegate doctor edge-a; }
identity() { variant "user = {\"client-certificate\": \"$PKI/$1.crt\", \"client-key\": \"$PKI/$1.key\"}"; }

# version_1 NAME KEY_KIND: an administrator's certificate with no extensions. OpenSSL 3.2 always
# adds some, so this takes the system's own, which may be older.
version_1() {
  openssl req -new -newkey "$2" -nodes -keyout "$PKI/$1.key" -subj /O=system:masters/CN=admin 2>/dev/null |
    command -p openssl x509 -req -CA "$PKI/client-ca.crt" -CAkey "$PKI/client-ca.key" -days 1 -out "$PKI/$1.crt" 2>/dev/null
  identity "$1"
}

await 30 reachable
version_1 microk8s rsa:2048
if [[ $(openssl x509 -in "$PKI/microk8s.crt" -noout -text) == *'Version: 1 '* ]]; then
  check "an X.509 v1 client certificate" works
else
  skip "an X.509 v1 client certificate" "this openssl no longer makes one"
fi
version_1 weak rsa:1024
check "a key that is too weak is named, with the way round" explained 'RSA of 2048 bits.*kubectl proxy'

variant .
check "a dead proxy, with the API server in NO_PROXY" works HTTPS_PROXY=http://127.0.0.1:3128 NO_PROXY=10.77.0.2
check "and a NO_PROXY with a range, spaces and a last comma" works https_proxy=127.0.0.1:3128 'no_proxy=<local>, 10.77.0.0/16,'
check "KUBECONFIG with a file that does not exist" works "KUBECONFIG=$LAB/nothing:$VARIANT"

cat >"$LAB/proxy" <<'SH'
while read -r line && [ "${#line}" -gt 1 ]; do :; done
printf 'HTTP/1.1 200 OK\r\n\r\n'
exec socat - TCP:10.77.0.2:6443
SH
start cp proxy socat TCP-LISTEN:3128,bind=127.0.0.1,fork,reuseaddr "EXEC:sh $LAB/proxy"
variant 'cluster += {server: "https://behind.invalid:6443", "tls-server-name": "10.77.0.2"}'
check "an API server that only HTTPS_PROXY reaches" await 5 works HTTPS_PROXY=http://127.0.0.1:3128
variant 'cluster += {server: "https://behind.invalid:6443", "tls-server-name": "10.77.0.2", "proxy-url": "http://127.0.0.1:3128"}'
check "proxy-url, which NO_PROXY does not override" works 'NO_PROXY=*'
stop cp proxy

variant 'cluster += {"certificate-authority-data": "", "proxy-url": "", "tls-server-name": ""} | user += {token: "", tokenFile: ""}'
check "empty values" works
# shellcheck disable=SC2016 # jq's variable
variant 'cluster |= {server, "certificate-authority": "", "certificate-authority-data": $ca}' --arg ca "$(base64 "$PKI/server-ca.crt")"
check "base64 over several lines" works
variant "cluster.\"certificate-authority\" = \"$PKI/apiserver.crt\""
check "the API server's own certificate as the authority" works
variant 'cluster |= {server, "insecure-skip-tls-verify": true}'
check "insecure-skip-tls-verify" works
{ printf '\xef\xbb\xbf'; kubectl config view --raw | sed 's/$/\r/'; } >"$VARIANT"
check "a BOM and CRLF" works

jq -n --rawfile crt "$PKI/microk8s.crt" --rawfile key "$PKI/microk8s.key" '{apiVersion: "client.authentication.k8s.io/v1beta1",
  kind: "ExecCredential", status: {clientCertificateData: $crt, clientKeyData: $key}}' >"$LAB/credential"
plugin() { variant "user = {exec: {apiVersion: \"client.authentication.k8s.io/v1beta1\", command: \"$1\", args: [\"$LAB/credential\", \"${2:--}\"]}}"; }
plugin cat /dev/null
check "a credential plugin" works
plugin cat "$LAB/nothing"
check "one that fails is named, and its output is not shown" explained 'credential plugin failed \(exit status: 1\); run that command by hand to see why$'
plugin no-such-plugin
check "one that is not installed" explained 'cannot be started.*install it'
variant 'del(."current-context")'
check "no current context" explained 'use-context'
variant "cluster.\"certificate-authority\" = \"$PKI/client-ca.crt\""
check "the wrong CA" explained 'invalid peer certificate.*certificate-authority'
