# shellcheck shell=bash
# The rules that steer tunnels, on each rule program and in both address families. No controller runs here, so the
# suite writes the objects that they would.

LEASE=10
STEERED=('cluster: {gatewayService: edgegate, steered: true}' 'certificates: {fleet: false}' 'tunnel: {selfSigned: true}' "$(ca_issuer)")
cloud() { k -n kubeedge "$@"; }

# pod_host NAME N: a pod on the host `cloud`, with the addresses 10.80.3.N and fd80::N
pod_host() {
  host "$1" "$((40 + $2))"
  ip -n "egt-$1" link del eth0
  ip -n egt-cloud link add "pod$2" type veth peer name eth0 netns "egt-$1"
  on cloud sh -ec "ip addr add 10.80.3.1/32 dev pod$2; ip addr add fe80::1/64 dev pod$2 nodad; ip link set pod$2 up
    ip route add 10.80.3.$2 dev pod$2; ip route add fd80::$2 dev pod$2"
  on "$1" sh -ec "ip addr add 10.80.3.$2/32 dev eth0; ip addr add fd80::$2/128 dev eth0 nodad; ip link set eth0 up
    ip route add default via 10.80.3.1 dev eth0 onlink; ip route add default via fe80::1 dev eth0"
}

# gateways NODE READY ADDRESS...: the gateways' EndpointSlices
gateways() {
  jq -n --arg node "$1" --argjson ready "$2" '("IPv4", "IPv6") as $family | {apiVersion: "discovery.k8s.io/v1", kind: "EndpointSlice",
    metadata: {name: ("edgegate-" + $family | ascii_downcase), labels: {"kubernetes.io/service-name": "edgegate"}}, addressType: $family,
    endpoints: [$ARGS.positional[] | select(contains(":") == ($family == "IPv6"))
      | {addresses: [.], nodeName: $node, conditions: {ready: true, serving: $ready}}]}' --args "${@:3}" | cloud apply -f - >/dev/null
}

owner() {
  jq -n '{apiVersion: "apps/v1", kind: "DaemonSet", metadata: {name: "relay"}, spec: {selector: {matchLabels: {app: "relay"}},
    template: {metadata: {labels: {app: "relay"}}, spec: {containers: [{name: "relay", image: "relay"}]}}}}' | cloud apply -f - >/dev/null
}

# steer [FLAG...]: (re)starts the relay beside cloudStream
steer() {
  stop cloud relay KILL
  start cloud relay edgegate relay --kubeconfig "$KUBECONFIG" --gateway-service edgegate --steer --node-name cloud \
    --daemon-set relay --lease "${LEASE}s" --probe-socket "$LAB/relay.socket" --token-file "$LAB/relay.token" "$@"
}
is_ready() { on cloud edgegate probe "$LAB/relay.socket"; }

# stand_in HOST: TLS servers on cloudStream's two ports, which send what they get back
stand_in() {
  local port
  for port in 10003 10004; do
    start "$1" "stream-$port" socat "OPENSSL-LISTEN:$port,pf=ip6,fork,reuseaddr,verify=0,cert=$PKI/apiserver.crt,key=$PKI/apiserver.key" 'SYSTEM:head -n 1'
  done
}

# kube_proxy BACKEND: what kube-proxy would write for cloudcore's Service with that program, in place of what it had
kube_proxy() {
  local program hook
  on cloud nft 'add table ip proxy; delete table ip proxy'
  for program in iptables iptables-legacy; do
    on cloud sh -c "$program-save -t nat | grep -v 'to-destination 10.80.3.5' | $program-restore"
  done
  case $1 in
    nftables) on cloud nft -f - <<NFT ;;
table ip proxy {
  chain services { ip daddr { $CLUSTER_IP, 10.81.0.1 } tcp dport 10004 dnat to 10.80.3.5; tcp dport 30004 dnat to 10.80.3.5:10004; }
  chain prerouting { type nat hook prerouting priority -100; jump services; }
  chain output { type nat hook output priority -100; jump services; }
}
NFT
    iptables*)
      for hook in PREROUTING OUTPUT; do
        on cloud "$1" -t nat -A $hook -p tcp -d "$CLUSTER_IP,10.81.0.1" --dport 10004 -j DNAT --to-destination 10.80.3.5
        on cloud "$1" -t nat -A $hook -p tcp --dport 30004 -j DNAT --to-destination 10.80.3.5:10004
      done
      ;;
  esac
}

# everywhere WHO: at the host's addresses, a pod's, and the Service's of every kind
everywhere() {
  local address who
  for address in {10.77.0.3,'[fd77::3]',10.80.3.5,'[fd80::5]'}:1000{3,4} 10.77.0.3:30004 "$CLUSTER_IP:10004" 10.81.0.1:10004; do
    for from in cp cloud; do
      who=$(who_answers "$address" on "$from")
      [[ $who == "$1" ]] || { echo "$who answers at $address to $from"; return 1; }
    done
  done
}
answers() { prints "^$1\$" who_answers "$2" on "${3:-edge-a}"; }
# The gateway sees both come from the steering host's address.
tells_outsiders_apart() {
  prints CN=system:node:edge-a certificate_at cp 10.77.0.3:10003 -servername edge-a &&
    prints 'CN ?= ?rcgen' on edge-a sh -c 'openssl s_client -connect 10.77.0.3:10003 -servername edge-a </dev/null'
}
peer_at() { on "$1" curl -fsS http://127.0.0.1:10005/nodes | jq -r '.nodes[] | select(.name == "edge-a") | .tunnel.peer'; }
own_rules() { on cloud sh -c 'nft list tables; iptables-save; ip6tables-save; iptables-legacy-save; ip6tables-legacy-save; ipset list -name' 2>/dev/null; }

stop cloud gateway
bare_node cloud '{}' 10.77.0.3
bare_node cloud2 '{}' 10.77.0.4
cloud create role steering --verb list,watch --resource endpointslices.discovery.k8s.io >/dev/null
cloud create rolebinding steering --role steering --serviceaccount kubeedge:cloudcore >/dev/null
k create clusterrole steering --verb get --resource nodes --dry-run=client -o json | jq '.rules[0] += {verbs: ["create"], resources: ["nodes/relay"]}' | k create -f - >/dev/null
k create clusterrolebinding steering --clusterrole steering --serviceaccount kubeedge:edgegate-relay >/dev/null
cloud create token edgegate-relay --audience edgegate-relay >"$LAB/relay.token"
on cloud sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
host cloud2 4
pod_host gateway 2
pod_host cloudcore 5
stand_in cloud
stand_in cloudcore
pod_manifest cloudcore cloud | jq '.metadata.labels = {kubeedge: "cloudcore"}' | cloud create -f - >/dev/null
cloud patch pod cloudcore --subresource status --type merge -p '{"status": {"podIP": "10.80.3.5", "podIPs": [{"ip": "10.80.3.5"}, {"ip": "fd80::5"}]}}' >/dev/null
jq -n '{apiVersion: "v1", kind: "Service", metadata: {name: "cloudcore"}, spec: {type: "NodePort", externalIPs: ["10.81.0.1"],
  ports: [{name: "hub", port: 10000, nodePort: 30000}, {name: "tunnel", port: 10004, nodePort: 30004}]}}' | cloud create -f - >/dev/null
k create service clusterip bystander --tcp 10004 >/dev/null
CLUSTER_IP=$(cloud get service cloudcore -o 'jsonpath={.spec.clusterIP}')
BYSTANDER=$(k get service bystander -o 'jsonpath={.spec.clusterIP}')
on cp sh -ec "for range in 10.78.0.0/24 10.80.3.0/24 10.81.0.1; do ip route add \$range via 10.77.0.3; done; ip route add fd80::/64 via fd77::3"
# In kube-proxy's IPVS mode, a cluster IP is an address of the host.
on cloud ip addr add "$BYSTANDER/32" dev lo
gateways cloud true 10.80.3.2 fd80::2
gateway gateway "${STEERED[@]}"
gateway cloud2 "${STEERED[@]}"

for backend in nftables iptables iptables-legacy; do
  kube_proxy $backend
  check "$backend: before any rule, cloudStream answers at each of its addresses" await 10 everywhere cloudStream
  owner
  gateways cloud true 10.80.3.2 fd80::2
  # A connection that cloudStream holds, and that speaks when told to.
  rm -f "$LAB/speak"
  start cp held sh -c "{ until [ -e $LAB/speak ]; do sleep 0.1; done; echo held; sleep 2; } | openssl s_client -quiet -connect 10.80.3.5:10004; echo ended"
  logged cp held 'verify return'
  steer --backend $backend
  check "$backend: the relay is ready" await 10 is_ready
  check "$backend: the gateway answers at each of cloudStream's addresses" everywhere gateway
  touch "$LAB/speak"
  check "$backend: a connection that cloudStream held is reset" eval "logged cp held ended && prints 'errno=104' cat $LAB/cp/held.log"
  check "$backend: another Service's port 10004 is left alone" answers cloudStream "$BYSTANDER:10004" cp
  check "$backend: loopback leads to the gateway's tunnel port" answers gateway 127.0.0.1:10004 cloud
  check "$backend: and to its kubelet port" answers gateway '[::1]:10003' cloud
  check "$backend: where only the cloud is shown a node's certificate" tells_outsiders_apart
  check "$backend: a gateway on the host sees the edge's own address" await 20 prints '^10.77.0.11:' peer_at gateway

  gateways cloud2 true 10.77.0.4
  # shellcheck disable=SC2016 # for eval
  check "$backend: one on another host is reached with masquerade" await 5 eval 'answers gateway 10.77.0.3:10004 && prints "peer=10.77.0.3:" cat "$LAB/cloud2/gateway.log"'
  check "$backend: which gives an outsider no node's certificate either" tells_outsiders_apart
  check "$backend: and through the relay over IPv6, which it lacks" answers gateway '[fd77::3]:10004'
  : >"$LAB/cloud2/gateway.log"
  gateways cloud false 10.80.3.2 fd80::2
  check "$backend: with no ready gateway, nobody answers" await 5 everywhere nobody
  gateways cloud true 10.80.3.2 fd80::2

  case $backend in
    nftables) damage=('nft flush table inet edgegate' 'nft flush set inet edgegate lease') ;;
    *) damage=("$backend -F; $backend -t nat -F EDGEGATE-STEER") ;;
  esac
  for command in "${damage[@]}"; do
    await 5 answers gateway 10.77.0.3:10003
    signal cloud relay STOP
    on cloud sh -c "$command"
    check "$backend: '$command' opens cloudStream" answers cloudStream 10.77.0.3:10003
    signal cloud relay CONT
    check "$backend: until the relay repairs it" within 3 answers gateway 10.77.0.3:10003
  done

  stop cloud relay
  check "$backend: a relay that stops leaves its rules" eval 'answers gateway 10.77.0.3:10004 && answers nobody 10.77.0.3:10003'
  await 20 prints '^10.77.0.11:' peer_at gateway
  # Any request would renew the lease, so this waits in silence. The edge's pings must do it.
  sleep $((LEASE + 2))
  check "$backend: they outlast their lease while a gateway holds a tunnel" answers gateway 10.77.0.3:10004
  stop gateway gateway KILL
  check "$backend: without relay and gateway, they refuse at first" answers nobody 10.77.0.3:10004
  check "$backend: and then lapse" within $((LEASE + 2)) answers cloudStream 10.77.0.3:10004
  gateway gateway "${STEERED[@]}"

  steer --backend $backend
  await 10 is_ready
  check "$backend: a new relay puts them in force again" answers gateway 10.77.0.3:10003
  check "$backend: they can be listed" prints 'edgegate|EDGEGATE' own_rules
  cloud delete daemonset relay >/dev/null
  check "$backend: deleting the DaemonSet removes them" within 3 lacks 'edgegate|EDGEGATE' own_rules
  stop cloud relay
done

owner
mkdir -p "$LAB/broken"
# shellcheck disable=SC2016 # for the script
printf '#!/bin/sh\n[ -e %s ] && [ "$1" != --check ] && kill -SEGV $$\nexec /usr/sbin/nft "$@"\n' "$LAB/broken/on" >"$LAB/broken/nft"
chmod +x "$LAB/broken/nft"
PATH=$LAB/broken:$PATH steer
await 10 is_ready
touch "$LAB/broken/on"
on cloud nft delete table inet edgegate
check "a relay whose nft crashes is not ready, and says why" await 5 fails_with 'cannot write the rules: .nft. failed .*SIGSEGV' is_ready
rm "$LAB/broken/on"
check "and is ready again once it can write" await 5 is_ready

# Debian 13's nft is the image's.
"$REPO/docker/debian-root" "$REPO/target/debian-root"
printf '#!/bin/sh\nexec chroot %s /usr/sbin/nft "$@"\n' "$REPO/target/debian-root" >"$LAB/broken/nft"
on cloud "$LAB/broken/nft" 'add table inet newer; add set inet newer addresses { type ipv4_addr; }'
PATH=$LAB/broken:$PATH steer
check "the image's nft works beside a set that a current nft wrote" await 10 eval 'is_ready && answers gateway 10.77.0.3:10003'
if dpkg --compare-versions "$(nft --version | grep -oP 'v\K[0-9.]+')" lt 1.1.2; then
  check "that set crashes this host's older nft" exits_printing 139 '' on cloud nft list ruleset
  on cloud "$LAB/broken/nft" delete table inet newer
  check "and the relay's own sets do not" prints 'set lease' on cloud nft list ruleset
else
  skip "an older nft beside the relay's sets" "this host's nft is current"
  on cloud nft delete table inet newer
fi

cloud delete daemonset/relay service/cloudcore role/steering rolebinding/steering endpointslice/edgegate-ipv{4,6} >/dev/null
cloud delete pod cloudcore --force &>/dev/null
k delete {clusterrole,clusterrolebinding}/steering service/bystander node/cloud node/cloud2 >/dev/null
stop cloud relay
for name in stream-1000{3,4}; do stop cloud "$name"; done
kube_proxy none
on cloud ip addr del "$BYSTANDER/32" dev lo
on cp sh -ec "for range in 10.78.0.0/24 10.80.3.0/24 10.81.0.1 fd80::/64; do ip route del \$range; done"
for name in gateway cloudcore cloud2; do remove_host $name && rm -rf --one-file-system "${LAB:?}/$name"; done
gateway cloud
await 40 reachable
