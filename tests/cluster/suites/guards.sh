# shellcheck shell=bash
# What an outsider, an edge or a stopping relay could make of the defaults.

RANGES=(--reach-range 192.168.0.0/16 --reach-range 10.0.0.0/8)
k apply -f "$REPO/deploy/reach.yaml" >/dev/null
gateway cloud 'reach: {nodePorts: [9100]}'
await 30 reachable
host outsider 50

shown_to() { on "$1" timeout 10 openssl s_client -connect 10.77.0.3:10003 "${@:2}" </dev/null 2>/dev/null | openssl x509 -noout -ext subjectAltName; }
relayed_by() { kubelet "$1" https://10.77.0.3:10003/healthz -k --haproxy-protocol; }
check "the API server's host is shown a node's certificate" prints DNS:edge-a shown_to cp -servername edge-a
check "an outsider is not" prints 'DNS:outsider.edgegate.invalid, IP Address:0.0.0.0$' shown_to outsider -servername edge-a
check "nor the fleet's" prints 'IP Address:0.0.0.0$' shown_to outsider
check "a load balancer's PROXY header is named in the log" eval '! relayed_by outsider && logged cloud gateway "Turn the PROXY protocol off"'
pod_manifest scraper cloud-1 | k create -f - >/dev/null
bare_node cloud-1 '{}' 10.77.0.60
k patch pod scraper --subresource status --type merge -p '{"status": {"podIP": "10.77.0.50", "podIPs": [{"ip": "10.77.0.50"}]}}' >/dev/null
check "a cloud node's pod outside every podCIDR is" await 10 prints DNS:edge-a shown_to outsider -servername edge-a
k delete pod/scraper node/cloud-1 --force &>/dev/null

check "without the relay, port-forward is refused, and the relay named" fails_with 'edgegate relay' k port-forward web 18080:8080
check "reach needs ranges" fails_with 'need --reach-range' on cp edgegate relay --kubeconfig "$KUBECONFIG" --reach-pods

relay --reach-port 9100 "${RANGES[@]}"
for each in websocket spdy; do
  # shellcheck disable=SC2016 # for the inner shell
  protocol $each start cp $each bash -c 'kubectl exec web -- sleep 60; echo "status $?"'
done
await 10 prints '^2$' metric streams
stop cp relay
for each in websocket spdy; do
  check "$each: an exec fails with the reason when its relay stops" await 5 prints 'the relay that carries it is stopping.*status 1' cat "$LAB/cp/$each.log"
done
check "and the audit log says so" logged cloud gateway '"ending":"cut".*relay that carries it'

captured() { on cp nft list set inet edgegate edges4; }
relay --reach-port 9100 "${RANGES[@]}"
check "a node's port is captured" await 5 prints '192.168.1.100 . 9100' captured
# Kubernetes takes all these names, and TLS none of them.
[[ -z ${KUBEEDGE_BIN:-} ]] || { mkdir -p "$LAB/exporter" && echo node_exporter >"$LAB/exporter/metrics"; }
number=20
for name in 123 a.svc.1; do
  number=$((number + 1))
  NODE_NAME=$name edge "odd-$number" $number 192.168.3.$number
  [[ -z ${KUBEEDGE_BIN:-} ]] || start "odd-$number" exporter busybox httpd -f -p 9100 -h "$LAB/exporter"
  check "the node $name answers the API server" await 30 k get --raw "/api/v1/nodes/$name/proxy/healthz" --request-timeout 2s
  check "and its node port a caller" await 10 prints node_exporter on cp curl -sS --max-time 3 "http://192.168.3.$number:9100/metrics"
  NODE_NAME=$name remove_edge "odd-$number"
done

stop cp relay
mkdir -p "$LAB/wrapper"
printf '#!/bin/sh\nmount -t proc -o subset=pid proc /proc && exec edgegate "$@"\n' >"$LAB/wrapper/edgegate"
chmod +x "$LAB/wrapper/edgegate"
PROGRAM=$LAB/wrapper/edgegate relay --reach-port 9100 "${RANGES[@]}"
check "a relay that cannot read the host's routes says so" logged cp relay 'cannot read /proc/net/.*none is captured'
check "and captures only kubelet ports" prints 'elements = . 192.168.1.100 . 10351 }' captured
stop cp relay

# With the label, the annotations and the version gone, what is left is the API server's own record.
second_site
stop edge-b edge KILL
k label node edge-b node-role.kubernetes.io/{edge,agent}- >/dev/null
check "a lost label is named as that" eval 'logged cloud gateway "lacks the label.*node=edge-b" && prints "warning +labels .*edge-b" on cp edgegate doctor edge-a'
k annotate node edge-b cloudcore- edgegate/holder- >/dev/null
k patch node edge-b --subresource status --type merge -p '{"status": {"nodeInfo": {"kubeletVersion": "v1.34.0"}}}' >/dev/null
check_real "with its annotations and version gone too, it is no cloud node" prints "warning +labels .*edge-b" on cp edgegate doctor edge-a
check_real "and takes no address from another site" exec_works
remove_edge edge-b

remove_host outsider
k delete -f "$REPO/deploy/reach.yaml" >/dev/null
gateway cloud
await 30 reachable
