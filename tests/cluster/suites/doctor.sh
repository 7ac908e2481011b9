# shellcheck shell=bash
# Breaks the cluster in each way that `doctor` tells apart.

doctor() { on "${FROM:-cp}" edgegate doctor "$@"; }

# names CAUSE [PATTERN] [NODE]: it exits 1, with that first broken hop
names() { await 40 fails_with "${2:-}.*First broken hop: [a-z-]+ \($1\).  Fix: " doctor "${3:-edge-a}"; }
mended() { await 40 reachable; }

# With real KubeEdge, cloudcore's own; otherwise a TLS server that answers 404 to anyone.
cloud_stream() {
  stop cloud gateway
  if [[ -n ${KUBEEDGE_BIN:-} ]]; then
    STREAM_CERTIFICATE=$1 cloudcore cloud true
  else
    printf 'HTTP/1.0 404 Not Found\r\n\r\n404: Page Not Found' >"$LAB/cloud/healthz"
    stop cloud stand-in
    start cloud stand-in env -C "$LAB/cloud" openssl s_server -quiet -HTTP -port 10003 -cert "$PKI/$1.crt" -key "$PKI/$1.key"
  fi
}

gateway cloud
mended
check "a healthy node passes every hop" prints 'ok +edged.*0 of 1 edge nodes have a fault' doctor
check "JSON output" prints '^\[true,null,12\]$' eval "doctor -o json | jq -c '[.ok, .nodes[0].cause, (.nodes[0].hops | length)]'"
check "from another host it says what it cannot see" prints 'unseen +verification' eval 'FROM=cloud doctor edge-a'
check "an unknown node" fails_with 'there is no node nowhere' doctor nowhere
check "nodes shows the tunnel" prints 'edge-a +connected .*ms +0 +10351 +in 29d' on cloud edgegate nodes

leaf cloudcore-only server-ca /CN=cloudcore-stream serverAuth IP:10.77.0.3
leaf with-the-node server-ca /CN=cloudcore-stream serverAuth IP:10.77.0.3,IP:192.168.1.100
cloud_stream cloudcore-only
check "before the install: a certificate without the node's address" names certificate-lacks-address 'serves anonymous callers.*CN=cloudcore-stream; SANs 10.77.0.3'
cloud_stream with-the-node
check "cloudStream still on" names cloudstream-on
stop cloud stand-in
cloudcore cloud

ca stranger-ca
gateway cloud "$(ca_issuer stranger-ca)"
check "an issuer that the API server does not trust" names untrusted-issuer 'issuer CN=stranger-ca'
gateway cloud "clients: {caFile: $PKI/stranger-ca.crt}"
check "a rejected client certificate" names client-rejected
gateway cloud 'certificates: {fleet: false}'
check "no certificate to show" names no-certificate
ahead=$(faketime -f +1h printenv LD_PRELOAD)
LD_PRELOAD=$ahead FAKETIME=+1h DONT_FAKE_MONOTONIC=1 gateway cloud "$(ca_issuer)"
check "a gateway whose clock is ahead" names clock-skew

forget_certificates
gateway cloud 'issuer: {approve: external}'
check "a pending CSR" names pending-csr 'is not approved'
gateway cloud "$(ca_issuer)"
k delete csr -l app.kubernetes.io/managed-by=edgegate >/dev/null
k delete clusterrolebinding edgegate >/dev/null
check "missing rights" names missing-rights subjectaccessreviews
k apply -f "$REPO/deploy/rbac.yaml" >/dev/null
mended

# The bridge refuses at once what a real network would let time out.
ip netns exec egt-net iptables -A FORWARD -d 192.168.0.0/16 -j REJECT --reject-with tcp-reset -p tcp
ip netns exec egt-net sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward; ip route add 192.168.0.0/16 dev br0'
undnat cp
check "no DNAT on the API server's host" names dnat-missing
dnat cp
on cp iptables -t nat -I TUNNEL-PORT -p tcp --dport 10351 -j DNAT --to 10.77.0.99:10003
check "a DNAT to a dead address" names dnat-dead 10.77.0.99
on cp iptables -t nat -D TUNNEL-PORT 1
on cp ip address add 10.77.0.9/24 dev eth0
on cp iptables -t nat -A POSTROUTING -p tcp --dport 10003 -j SNAT --to 10.77.0.9
gateway cloud "$(ca_issuer)"
check "an API server that dials from an address that nothing lists" names outsider
gateway cloud "$(ca_issuer)" 'clients: {addressRanges: [10.77.0.9]}'
check "which the remedy mends" mended
on cp sh -ec 'iptables -t nat -F POSTROUTING; ip address del 10.77.0.9/24 dev eth0'
start cloud front busybox httpd -f -p 8003 -h /tmp
on cp iptables -t nat -I TUNNEL-PORT -p tcp --dport 10351 -j DNAT --to 10.77.0.3:8003
check "an HTTP server in front of the kubelet port" names proxy-in-front
on cp iptables -t nat -D TUNNEL-PORT 1
stop cloud front
bare_edge lodger 10.77.0.2
check "an edge at the API server's address" names address-taken '' lodger
k delete node lodger >/dev/null
bare_edge misdirected 192.168.5.5
set_port misdirected 12345 >/dev/null
check "a wrong port on the Node" names wrong-port 'says 12345' misdirected
k delete node misdirected >/dev/null
ip netns exec egt-net sh -c 'echo 0 >/proc/sys/net/ipv4/ip_forward; ip route del 192.168.0.0/16; iptables -F FORWARD'

EDGE_STREAM=false start_edge edge-a
check "edgeStream off" names no-tunnel 'last seen'
on edge-a curl -s --max-time 2 -k --haproxy-protocol https://10.77.0.3:10004/ || true
check "a load balancer that speaks the PROXY protocol to the tunnel port" names proxy-in-front
edge_certificate shared /O=kubeEdge/CN=kubeedge.io
DAYS=0 edge_certificate expired /O=system:nodes/CN=system:node:edge-a
start_edge edge-a cloud shared
check "a shared edge identity" names shared-identity
check "the refusal is an Event on the Node" prints 'TunnelRefused' k describe node edge-a
check "and a note in nodes" prints 'edge-a +refused.*shared identity' on cloud edgegate nodes
sleep 2 # It is valid through the second in which it was signed.
start_edge edge-a cloud expired
check "an expired edge identity" names expired-identity
start_edge edge-a
mended

ADDRESS_TYPES=Hostname,InternalIP apiserver
check "a hostname that the API server cannot resolve" names hostname-unresolved

# k3s's proxy answers so for a node that has no k3s agent.
printf 'HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n' >"$LAB/502"
start cp egress socat UNIX-LISTEN:/run/egress,fork,unlink-early "SYSTEM:head -n 1 >/dev/null; cat $LAB/502; sleep 1"
cat >"$LAB/egress.yaml" <<YAML
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection: {proxyProtocol: HTTPConnect, transport: {uds: {udsName: /run/egress}}}
YAML
apiserver --egress-selector-config-file "$LAB/egress.yaml"
check "k3s's egress proxy" names egress-proxy
stop cp egress

printf 'HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n' >"$LAB/403"
start cp proxy socat TCP-LISTEN:3128,bind=127.0.0.1,fork,reuseaddr "SYSTEM:head -n 1 >/dev/null; cat $LAB/403; sleep 1"
HTTPS_PROXY=http://user:s3cret@127.0.0.1:3128 NO_PROXY=10.77.0.0/24 apiserver
check "the API server's HTTPS_PROXY" names https-proxy 'through 127.0.0.1:'
check "where its environment cannot be seen, doctor does not guess" eval 'FROM=cloud names unknown'
stop cp proxy

apiserver --kubelet-certificate-authority=
check "verification off is a warning" await 40 prints 'warning +verification' doctor edge-a
apiserver
gateway cloud
mended

outside() { on cp curl -sS --max-time 5 -k -w ' status %{http_code}' "$@"; }
check "health answers another host" prints 'ok.* status 200' outside http://10.77.0.3:10006/healthz
check "but gives it no metrics" prints 'status 404' outside http://10.77.0.3:10006/metrics
check "nor does the admin port" exits_printing 7 'status 000' outside http://10.77.0.3:10005/metrics
check "nor the kubelet port" prints 'status 401' outside https://10.77.0.3:10003/metrics
check "nor the tunnel port" eval '! outside https://10.77.0.3:10004/metrics && logged cloud gateway "is not edgecore.s WebSocket upgrade"'
gateway cloud 'listen: {admin: "[::]:10005"}'
check "an exposed admin port wants credentials" await 10 prints 'status 401' outside https://10.77.0.3:10005/nodes
check "and serves a caller with rights" prints 'edgegate_tunnels.*status 200' outside https://10.77.0.3:10005/metrics --cert "$PKI/admin.crt" --key "$PKI/admin.key"
gateway cloud
mended
