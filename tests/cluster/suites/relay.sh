# shellcheck shell=bash
# Replicas, and the relay with real rules, on each rule program.

SETTINGS=('certificates: {fleet: false}' 'sharedAddressPorts: 10400-10499')

all_rules() { on cp sh -c 'nft --stateless list ruleset; iptables-legacy -t nat -S; ip6tables-legacy -t nat -S; ipset save' 2>/dev/null | sed 's/counter packets.* bytes [0-9]*//; s/ initval.*//; s/ expires [0-9a-z]*//' | sort; }
our_rules() { all_rules | grep -iE 'edgegate|@edges|\. 10[0-9]{3}'; }
shows() { prints "CN=system:node:$1,O" certificate_at "${3:-cp}" "$2"; }
exec_works() { PATIENCE=1 prints '^hi$' k exec web -- echo hi; }
holder_of() { k get node "$1" -o 'jsonpath={.metadata.annotations.edgegate/holder}' | jq -r .address; }
node_writes() { metric 'node_writes_total{result="ok"}' "$1"; }

gateway cloud "${SETTINGS[@]}"
check "with the fleet certificate off and no relay, the log points to the relay" eval "! reachable && logged cloud gateway 'fleet is off.*edgegate relay'"
check "no right to change rules is said so" fails_with 'no right to change packet rules' \
  on cp setpriv --bounding-set -net_admin edgegate relay --kubeconfig "$KUBECONFIG"
check "no rule program is said so" fails_with 'nft. is not installed.*iptables. is not installed' \
  on cp env PATH="$BUILD" edgegate relay --kubeconfig "$KUBECONFIG"

# A pod on the API server's host, behind an interface with no address of its own.
host pod 40
ip -n egt-pod link del eth0
ip -n egt-cp link add pod0 type veth peer name eth0 netns egt-pod
on cp sh -c 'ip link set pod0 up; ip route add 10.80.0.2 dev pod0; echo 1 >/proc/sys/net/ipv4/ip_forward'
on pod sh -c 'ip addr add 10.80.0.2/32 dev eth0; ip link set eth0 up; ip route add default via 10.77.0.2 dev eth0 onlink'
bare_node with-pods '{}' 10.77.0.61
k patch node with-pods --type merge -p '{"spec": {"podCIDR": "10.80.0.0/24", "podCIDRs": ["10.80.0.0/24"]}}' >/dev/null

# An edge claims this host's address, where an unrelated service listens.
host bystander 50
start bystander web sh -c 'echo bystander >/run/index.html; busybox httpd -p 8080 -h /run; exec busybox httpd -f -p 10250 -h /run'
bystander() { on cp curl -sS --max-time 2 "http://10.77.0.50:$1/"; }
bare_edge dual-stack 192.168.6.6 fd66::6 10.77.0.50
await 10 prints 10351 port_of dual-stack

flush() { on cp sh -c "$1"; }
for backend in nftables iptables iptables-legacy; do
  others=$(all_rules | grep TUNNEL-PORT)
  relay --backend "$backend" --capture-10250 --host-address 10.77.0.2,fd77::2
  check "$backend: ahead of KubeEdge's DNAT, a handshake shows the node's own name" await 5 shows edge-a 192.168.1.100:10351
  check "$backend: logs" await 10 reachable
  check "$backend: exec" await 5 exec_works
  check "$backend: a pod's connection" shows edge-a 192.168.1.100:10351 pod
  check "$backend: port 10250" prints '^ok status 200' kubelet cp https://192.168.1.100:10250/healthz
  check "$backend: IPv6" shows dual-stack '[fd66::6]:10351'
  check "$backend: another port of an edge's address is untouched" prints bystander bystander 8080
  bare_node cloud-twin '{}' 10.77.0.50
  check "$backend: an address that a cloud node has too is untouched" await 3 prints bystander bystander 10250

  installed=$(our_rules)
  is_as_installed() { [[ $(our_rules) == "$installed" ]]; }
  case $backend in
    nftables) damage=('nft delete table inet edgegate' 'nft flush table inet edgegate' 'nft flush set inet edgegate edges4') ;;
    *) damage=("$backend -t nat -F EDGEGATE-OUTPUT" "$backend -t nat -D OUTPUT -j EDGEGATE-OUTPUT" 'ipset flush edgegate6') ;;
  esac
  for command in "${damage[@]}"; do
    flush "$command"
    check "$backend: repaired after '$command'" within 5 is_as_installed
  done
  stop cp relay KILL
  relay --backend "$backend" --capture-10250 --host-address 10.77.0.2,fd77::2
  check "$backend: killed and restarted, it leaves no duplicates" is_as_installed
  check "$backend: its rules can be listed" our_rules
  stop cp relay
  check "$backend: stopped, its rules are gone" not our_rules
  check "$backend: and KubeEdge's are as they were" test "$(all_rules | grep TUNNEL-PORT)" == "$others"
  k delete node cloud-twin >/dev/null
done
k delete node dual-stack with-pods >/dev/null
remove_host pod

undnat cp
relay
check "in place of iptables-manager" await 10 exec_works
check "the gateway logs the claimed source beside the real peer" logged cloud gateway '"peer":"10.77.0.2:[0-9]+","claimedSource":"10.77.0.2:'

edge edge-six 16 fd66::100
pod web-six edge-six
await 30 prints 10351 port_of edge-six
check "an IPv6 node: logs" await 30 reachable web-six
check "an IPv6 node: exec" prints '^hi$' k exec web-six -- echo hi
remove_edge edge-six

both_ports() { echo "$(port_of edge-a)/$(port_of edge-b)"; }
have_two_ports() { ports=$(both_ports) && [[ $ports == 104??/104?? && ${ports%/*} != "${ports#*/}" ]]; }
second_site
check "two nodes on one address get two ports from the range" await 10 have_two_ports
ports=$(both_ports)
for node in edge-a edge-b; do
  check "a scrape of $node gets its certificate" await 5 shows $node "192.168.1.100:$(port_of $node)"
  check "and its data" prints "\"nodeName\": ?\"$node\"" kubelet cp "https://192.168.1.100:$(port_of $node)/stats/summary"
done
gateway cloud "${SETTINGS[@]}"
set_port edge-a 10350 >/dev/null
start_edge edge-b
await 30 reachable web-b
check "they keep their ports across restarts" await 10 prints "^$ports\$" both_ports

host cloud2 4
cloudcore cloud2
gateway cloud2 "${SETTINGS[@]}"
start_edge edge-b cloud2
await 30 prints 10.77.0.4 holder_of edge-b
check "and across replicas" prints "^$ports\$" both_ports
check "a node with its control link on one replica and its tunnel on another" await 30 reachable web-b
remove_edge edge-b
check "alone on its address, a node gets the usual port back" await 10 prints '^10351$' port_of edge-a

# The edge's address for the gateway stays the same, and a rule moves it, as a load balancer would.
send_tunnel_to() {
  on edge-a iptables -t nat -F OUTPUT
  on edge-a iptables -t nat -A OUTPUT -p tcp --dport 10004 -j DNAT --to "$(address_of "$1")"
}
tunnel_reaches() { await 40 grep -q 'tunnel connected node=edge-a' "$LAB/$1/gateway.log"; }
send_tunnel_to cloud2
stop cloud gateway KILL
tunnel_reaches cloud2
check "a replica dies, and exec works soon after the new tunnel" within 5 exec_works

# Here the old replica is cut off from the edge, and still believes in its tunnel.
gateway cloud "${SETTINGS[@]}"
send_tunnel_to cloud
on cloud2 iptables -A INPUT -p tcp --dport 10004 -j DROP
writes=$(node_writes cloud2)
start_edge edge-a
tunnel_reaches cloud
await 40 exec_works
sleep 5
check "a replica with a dead tunnel does not fight over the Node" test "$(holder_of edge-a) $(node_writes cloud2)" == "10.77.0.3 $writes"
on cloud2 iptables -F INPUT
stop cloud2 gateway
stop cloud2 cloudcore KILL
edit_record 'del(.ipTunnelPort["10.77.0.4"])'

# As iptables-manager does when cloudcore's pod is deleted, the old entry goes; its port is never reused.
previous=cloud
for next in cloud2 cloud cloud cloud2 cloud; do
  stop "$previous" gateway KILL
  edit_record "del(.ipTunnelPort[\"$(address_of "$previous")\"])"
  send_tunnel_to "$next"
  cloudcore "$next"
  gateway "$next" "${SETTINGS[@]}"
  check "replaced from $previous to $next, it recovers with no edits" await 30 exec_works
  check "and only the current port is captured" await 10 prints "elements = . 192.168.1.100 . $(record | jq '.ipTunnelPort[]') }" on cp nft list set inet edgegate edges4
  previous=$next
done
on edge-a iptables -t nat -F OUTPUT
remove_host cloud2

rm -f "$LAB/dialled"
start bystander trap busybox nc -l -p 10003 -e touch "$LAB/dialled"
bare_edge liar 192.168.6.7
await 10 prints "$(port_of edge-a)" port_of liar
k annotate node liar 'edgegate/holder={"version":1,"address":"10.77.0.50"}' >/dev/null
sleep 1
check "an annotation with a foreign address still leads to a real gateway" await 5 shows liar "192.168.6.7:$(port_of liar)"
check "and that address is never dialled" test ! -e "$LAB/dialled"
check "which would have been seen" eval "on cp busybox nc 10.77.0.50 10003 </dev/null; await 3 test -e $LAB/dialled"
k delete node liar >/dev/null
remove_host bystander

stop cp relay
edit_record '{ipTunnelPort: {"10.77.0.3": 10351}, port: {"10351": true}}'
dnat cp
gateway cloud
await 40 reachable
