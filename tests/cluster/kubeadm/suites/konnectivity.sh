# shellcheck shell=bash
# The API server dials kubelets through a Konnectivity agent in a pod on the worker, as on AKS.
#   KONNECTIVITY_BIN=DIR   a folder with the server and agent of apiserver-network-proxy

if [[ -z ${KONNECTIVITY_BIN:-} || $HUB != cloud ]]; then
  skip "behind Konnectivity" "needs KONNECTIVITY_BIN, and cloudcore on the worker"
  return
fi
KUBERNETES=$LAB/cp/root/etc/kubernetes
leaf konnectivity server-ca /CN=konnectivity serverAuth,clientAuth IP:10.77.0.2
# The API server's pod mounts the pki folder already.
start cp konnectivity "$KONNECTIVITY_BIN/server" --mode=grpc --uds-name=/etc/kubernetes/pki/konnectivity.sock --delete-existing-uds-file --server-port=0 \
  --cluster-cert="$PKI/konnectivity.crt" --cluster-key="$PKI/konnectivity.key" --cluster-ca-cert="$PKI/server-ca.crt"
cat >"$KUBERNETES/pki/egress.yaml" <<YAML
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection: {proxyProtocol: GRPC, transport: {uds: {udsName: /etc/kubernetes/pki/konnectivity.sock}}}
YAML
image agent lab.invalid/konnectivity-agent:1 '["agent"]' none "$KONNECTIVITY_BIN/agent"
import cloud agent
k -n kube-system create secret generic konnectivity --from-file "$PKI/konnectivity.crt" --from-file "$PKI/konnectivity.key" --from-file "$PKI/server-ca.crt" >/dev/null
k -n kube-system create -f - >/dev/null <<YAML
apiVersion: v1
kind: Pod
metadata: {name: konnectivity-agent, labels: {app: konnectivity-agent}}
spec:
  nodeName: cloud
  containers:
    - name: agent
      image: lab.invalid/konnectivity-agent:1
      args: [--proxy-server-host=10.77.0.2, --ca-cert=/pki/server-ca.crt, --agent-cert=/pki/konnectivity.crt, --agent-key=/pki/konnectivity.key]
      volumeMounts: [{name: pki, mountPath: /pki}]
  volumes: [{name: pki, secret: {secretName: konnectivity}}]
YAML

api_server_flags() { k -n kube-system get pod kube-apiserver-cp -o 'jsonpath={.spec.containers[0].command}'; }
cp "$KUBERNETES/manifests/kube-apiserver.yaml" "$LAB/kube-apiserver.yaml"
sed '/- kube-apiserver$/a\    - --egress-selector-config-file=/etc/kubernetes/pki/egress.yaml' "$LAB/kube-apiserver.yaml" >"$KUBERNETES/manifests/kube-apiserver.yaml"
await 180 prints egress-selector api_server_flags
await 60 k get --raw /api/v1/nodes/cloud/proxy/healthz

check "the chart installs with the relay on the workers only" chart install --set-json 'relay.tolerations=[]'
check "the worker has rules" prints edgegate on cloud nft list ruleset
check "the API server's host has no rule" lacks 'edgegate|EDGEGATE|TUNNEL-PORT' on cp sh -c 'nft list ruleset; iptables-legacy-save'
check "logs" await 30 prints 'hello from edge-a' k logs web
for kind in websocket spdy; do check "exec over $kind" protocol $kind exec_works; done
check "the agent's pod made the dial" prints '"claimedSource":"10.80.3.' cloud logs deployment/edgegate -c edgegate
check "with the node's own certificate" prints 'CN=system:node:edge-a,O' certificate_at cloud 192.168.1.100:10350
check "doctor looks for the relay beside the agent" await 60 prints 'ok +rules .* on cloud, where a Konnectivity agent' doctor
check "helm uninstall" uninstall

cp "$LAB/kube-apiserver.yaml" "$KUBERNETES/manifests/kube-apiserver.yaml"
await 180 lacks egress-selector api_server_flags
k -n kube-system delete pod/konnectivity-agent secret/konnectivity --wait=false >/dev/null
stop cp konnectivity
