# shellcheck shell=bash
# cloudcore in a pod behind a Service, and gateways for a relay to steer to. No controller runs in this lab, so these
# write the objects and the rules that controllers would.

cloud() { k -n kubeedge "$@"; }
cluster_ip() { cloud get service "$1" -o 'jsonpath={.spec.clusterIP}'; }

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

# bridged_pod NAME: a pod on the host `cloud` behind a bridge that the kernel filters, as with flannel
bridged_pod() {
  host "$1" 49
  ip -n "egt-$1" link del eth0
  ip -n egt-cloud link add bridged type veth peer name eth0 netns "egt-$1"
  on cloud sh -ec 'ip link add bridge0 up type bridge; ip link set bridged master bridge0 up
    ip addr add 10.80.9.1/24 dev bridge0; ip addr add fd89::1/64 dev bridge0 nodad
    sysctl -qw net.bridge.bridge-nf-call-iptables=1 net.bridge.bridge-nf-call-ip6tables=1'
  on "$1" sh -ec 'ip addr add 10.80.9.2/24 dev eth0; ip addr add fd89::2/64 dev eth0 nodad; ip link set eth0 up
    ip route add default via 10.80.9.1; ip route add default via fd89::1'
}

# firewall PORTS: the host `cloud` drops new TCP connections to any other port
firewall() {
  local program
  for program in iptables ip6tables; do
    on cloud sh -ec "$program -N FIREWALL 2>/dev/null && $program -A INPUT -j FIREWALL; $program -F FIREWALL
      $program -A FIREWALL -p tcp --syn -m multiport ! --dports $1 -j DROP"
  done
}

# gateways NODE READY ADDRESS...: the gateways' EndpointSlices
gateways() {
  jq -n --arg node "$1" --argjson ready "$2" '("IPv4", "IPv6") as $family | {apiVersion: "discovery.k8s.io/v1", kind: "EndpointSlice",
    metadata: {name: ("edgegate-" + $family | ascii_downcase), labels: {"kubernetes.io/service-name": "edgegate"}}, addressType: $family,
    endpoints: [$ARGS.positional[] | select(contains(":") == ($family == "IPv6"))
      | {addresses: [.], nodeName: $node, conditions: {ready: true, serving: $ready}}]}' --args "${@:3}" | cloud apply -f - >/dev/null
}

# steered_gateway HOST [TUNNEL_SETTINGS]
steered_gateway() {
  gateway "$1" 'cluster: {gatewayService: edgegate, steered: true}' "tunnel: {selfSigned: true, ${2:-}}" "$(ca_issuer)"
}

# steer [FLAG...]: (re)starts the relay beside cloudStream, as the service `relay` or NAME
steer() {
  stop cloud "${NAME:-relay}" KILL
  start cloud "${NAME:-relay}" edgegate relay --kubeconfig "$KUBECONFIG" --gateway-service edgegate --steer --node-name cloud \
    --daemon-set relay --probe-socket "$LAB/relay.socket" --token-file "$LAB/relay.token" "$@"
  await 10 relay_is_ready
}
relay_is_ready() { on cloud edgegate probe "$LAB/relay.socket"; }

# stand_in HOST: TLS servers on cloudStream's two ports, which send what they get back
stand_in() {
  local port
  for port in 10003 10004; do
    start "$1" "stream-$port" socat "OPENSSL-LISTEN:$port,pf=ip6,fork,reuseaddr,verify=0,cert=$PKI/apiserver.crt,key=$PKI/apiserver.key" 'SYSTEM:head -n 1'
  done
}

# kube_proxy BACKEND: what kube-proxy would write for cloudcore's Service with that program
kube_proxy() {
  local hook addresses
  addresses=$(cluster_ip cloudcore),10.81.0.1
  [[ $1 != nftables ]] || {
    on cloud nft "table ip proxy {
      chain services { ip daddr { $addresses } tcp dport 10004 dnat to 10.80.3.5; tcp dport 30004 dnat to 10.80.3.5:10004; }
      chain prerouting { type nat hook prerouting priority -100; jump services; }
      chain output { type nat hook output priority -100; jump services; }
    }"
    return
  }
  for hook in PREROUTING OUTPUT; do
    on cloud "$1" -t nat -A $hook -p tcp -d "$addresses" --dport 10004 -j DNAT --to-destination 10.80.3.5
    on cloud "$1" -t nat -A $hook -p tcp --dport 30004 -j DNAT --to-destination 10.80.3.5:10004
  done
}

# At the host's addresses, a pod's, and the Service's of every kind.
who_answers_everywhere() {
  local address from
  for address in {10.77.0.3,'[fd77::3]',10.80.3.5,'[fd80::5]'}:1000{3,4} 10.77.0.3:30004 "$(cluster_ip cloudcore):10004" 10.81.0.1:10004; do
    for from in cp cloud; do echo "$(who_answers "$address" on "$from") at $address on $from" & done
  done
  wait
}

# What the chart would give a gateway on the pod `gateway` and a relay on `cloud`.
chart_objects() {
  stop cloud gateway
  bare_node cloud '{}' 10.77.0.3
  cloud create role steering --verb list,watch --resource endpointslices.discovery.k8s.io
  cloud create role takeover --verb list,watch --resource configmaps --resource-name edgegate-takeover
  cloud create rolebinding takeover --role takeover --serviceaccount kubeedge:cloudcore
  cloud create configmap edgegate-takeover --from-literal 'record={"version": 1, "takenOver": true}'
  cloud create rolebinding steering --role steering --serviceaccount=kubeedge:{cloudcore,edgegate-relay}
  k create clusterrole steering --verb get --resource nodes --dry-run=client -o json | jq '.rules[0] += {verbs: ["create"], resources: ["nodes/relay"]}' | k create -f -
  k create clusterrolebinding steering --clusterrole steering --serviceaccount kubeedge:edgegate-relay
  cloud create token edgegate-relay --audience edgegate-relay >"$LAB/relay.token"
  on cloud sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
  pod_host gateway 2
  jq -n '{apiVersion: "apps/v1", kind: "DaemonSet", metadata: {name: "relay"}, spec: {selector: {matchLabels: {app: "relay"}},
    template: {metadata: {labels: {app: "relay"}}, spec: {containers: [{name: "relay", image: "relay"}]}}}}' | cloud create -f -
  gateways cloud true 10.80.3.2 fd80::2
  on cp ip route add 10.80.3.0/24 via 10.77.0.3
}

steering_up() {
  chart_objects
  pod_host cloudcore 5
  stand_in cloud
  stand_in cloudcore
  pod_manifest cloudcore cloud | jq '.metadata.labels = {kubeedge: "cloudcore"}' | cloud create -f -
  cloud patch pod cloudcore --subresource status --type merge -p '{"status": {"podIP": "10.80.3.5", "podIPs": [{"ip": "10.80.3.5"}, {"ip": "fd80::5"}]}}'
  jq -n '{apiVersion: "v1", kind: "Service", metadata: {name: "cloudcore"}, spec: {type: "NodePort", externalIPs: ["10.81.0.1"],
      ports: [{name: "hub", port: 10000, nodePort: 30000}, {name: "tunnel", port: 10004, nodePort: 30004}]}}' | cloud create -f -
  cloud create service clusterip bystander --tcp 10004
  on cp sh -ec "for range in 10.78.0.0/24 10.81.0.1; do ip route add \$range via 10.77.0.3; done; ip route add fd80::/64 via fd77::3"
  # In kube-proxy's IPVS mode, a cluster IP is an address of the host.
  on cloud ip addr add "$(cluster_ip bystander)/32" dev lo
  steered_gateway gateway
}

# Removes the rules, routes and addresses. The hosts, services and objects are left.
steering_down() {
  local program link
  stop cloud relay KILL
  cloud delete configmap edgegate-takeover
  on cloud nft flush ruleset
  for program in ip{,6}tables-legacy; do on cloud sh -c "for table in filter nat mangle raw; do $program -t \$table -F; $program -t \$table -X; done"; done
  await 5 on cloud ipset destroy
  on cloud ip addr flush dev lo scope global
  on cp sh -ec "for range in 10.78.0.0/24 10.80.3.0/24 10.81.0.1 fd80::/64; do ip route del \$range; done"
  stop gateway gateway KILL
  # The kernel takes its time to remove a namespace's links.
  ip -n egt-cloud link del bridge0 2>/dev/null || true
  for link in pod2 pod5; do ip -n egt-cloud link del $link; done
}
