# shellcheck shell=bash
# The network between the cloud hosts. With HARDENED it is what careful operators have: an overlay with a bridge on each
# host, as flannel makes it; a firewall that drops what the guides of Kubernetes and KubeEdge do not list; and a
# NetworkPolicy that denies all traffic in the namespace kubeedge.

# connect_host HOST N PEER_N: the host N reaches the pods of the host PEER_N
connect_host() {
  on "$1" ip route add "fd80:0:0:$3::/64" via "fd77::$3"
  if [[ -n ${HARDENED:-} ]]; then
    overlay "$@"
    close_firewall "$1"
  else
    on "$1" ip route add "10.80.$3.0/24" via "10.77.0.$3"
  fi
}

# A host dials other hosts' pods from 10.80.N.0, which its Node does not list.
overlay() {
  on "$1" sh -ec "ip link add overlay type vxlan id 1 local 10.77.0.$2 remote 10.77.0.$3 dstport 8472 dev eth0
    ip address add 10.80.$2.0/32 dev overlay; ip link set overlay up
    ip route add 10.80.$3.0/24 via 10.80.$3.0 dev overlay onlink
    iptables -t nat -A POSTROUTING -s 10.80.$2.0/24 ! -d 10.80.0.0/16 -j MASQUERADE
    sysctl -qw net.bridge.bridge-nf-call-iptables=1 net.bridge.bridge-nf-call-ip6tables=1"
  jq '.plugins[0] += {type: "bridge", bridge: "cni0", isGateway: true, hairpinMode: true, mtu: 1450}' "$LAB/$1/cni/lab.conflist" >"$LAB/$1/bridged"
  mv "$LAB/$1/bridged" "$LAB/$1/cni/lab.conflist"
}

close_firewall() {
  local program pods icmp
  while read -r program pods icmp; do
    on "$1" "$program-restore" --noflush <<RULES
*filter
:INPUT DROP [0:0]
:FORWARD DROP [0:0]
-A INPUT -i lo -j ACCEPT
-A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
-A INPUT -p $icmp -j ACCEPT
-A INPUT -p udp --dport 8472 -j ACCEPT
-A INPUT -p tcp -m multiport --dports 6443,10250,10000:10004 -j ACCEPT
-A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
-A FORWARD -s $pods -j ACCEPT
-A FORWARD -d $pods -j ACCEPT
COMMIT
RULES
  done <<<$'iptables 10.80.0.0/16 icmp\nip6tables fd80::/56 ipv6-icmp'
}

# enforce_policies HOST. kube-network-policies judges the packets. Its own rules need nftables' queue, which some
# kernels lack, so these send it each new connection of a pod.
enforce_policies() {
  local account=/run/secrets/kubernetes.io/serviceaccount rule
  [[ -n ${HARDENED:-} ]] || return 0
  on "$1" sh -ec "mkdir -p $account; cp '$LAB/policies.token' $account/token; cp '$LAB/cp/root/etc/kubernetes/pki/ca.crt' $account"
  start "$1" policies env KUBERNETES_SERVICE_HOST=10.77.0.2 KUBERNETES_SERVICE_PORT=6443 "$REPO/target/tools/policies/cmd" \
    --hostname-override "$1" --disable-nri --netfilter-bug-1766-fix=false --metrics-bind-address 127.0.0.1:9080
  await 30 on "$1" grep -q '^ *100 ' /proc/net/netfilter/nfnetlink_queue
  for rule in 'INPUT -i cni0' 'POSTROUTING -d 10.80.0.0/16' 'POSTROUTING -s 10.80.0.0/16 ! -d 10.80.0.0/16'; do
    # shellcheck disable=SC2086 # the words of a rule
    on "$1" iptables -t mangle -A $rule -p tcp -m conntrack --ctstate NEW -j NFQUEUE --queue-num 100
  done
}

deny_by_default() {
  [[ -n ${HARDENED:-} ]] || return 0
  k -n kube-system create serviceaccount policies
  k create clusterrole policies --verb list,watch --resource pods,namespaces,nodes,networkpolicies.networking.k8s.io
  k create clusterrolebinding policies --clusterrole policies --serviceaccount kube-system:policies
  # kubectl before 1.24 cannot ask for a token.
  k create --raw /api/v1/namespaces/kube-system/serviceaccounts/policies/token -f - <<<'{"spec": {"expirationSeconds": 86400}}' |
    jq -j .status.token >"$LAB/policies.token"
  # cloudcore's own policy matters only while it is on the pod network.
  jq -n '{"default-deny": {podSelector: {}}, cloudcore: {podSelector: {matchLabels: {kubeedge: "cloudcore"}}, ingress: [{}], egress: [{}]}}
    | to_entries[] | {apiVersion: "networking.k8s.io/v1", kind: "NetworkPolicy", metadata: {name: .key},
      spec: (.value + {policyTypes: ["Ingress", "Egress"]})}' | k -n kubeedge create -f -
  enforce_policies cp
  enforce_policies cloud
} >/dev/null
