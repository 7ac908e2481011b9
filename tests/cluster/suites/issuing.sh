# shellcheck shell=bash
# The `csr` issuer against the real signer, the approver, and rotation in the cluster.

ours() { k get csr -l app.kubernetes.io/managed-by=edgegate -o name; }
count_ours() { ours | wc -l; }
issued() { metric 'issuances_total{result="ok"}'; }
own_certificate() { certificate_at cp 10.77.0.3:10003 -servername "$1"; }
STORED=$LAB/cloud/root/var/lib/edgegate/certificates

forget_certificates
gateway cloud
check "a connected node's certificate and the fleet's are asked for ahead" await 20 prints '^2$' issued
check "finished requests are deleted" await 5 prints '^0$' count_ours
check "keys are stored with mode 0600" prints $'^600\n600$' stat -c %a "$STORED"/*.json

stop cloud gateway KILL
gateway cloud
await 30 reachable
check "a restart asks for nothing again" prints '^0$' issued

stop cloud gateway
for file in "$STORED"/*.json; do truncate -s 100 "$file"; done
gateway cloud
check "damaged files are set aside" logged cloud gateway 'WARN .*is damaged.*set aside'
check "and issued again" await 30 reachable

bare_edge newcomer 192.168.7.7
check "a new address is in the fleet certificate within 2 s" within 2 prints 192.168.7.7 certificate_at cp 10.77.0.3:10003
check "a new node has its own within 2 s" within 2 prints CN=system:node:newcomer own_certificate newcomer
edge edge-j 13 192.168.8.8
await 30 grep -q 'tunnel connected node=edge-j' "$LAB/cloud/gateway.log"
check "a node that has just joined answers within 2 s" within 2 k get --raw /api/v1/nodes/edge-j/proxy/healthz --request-timeout 1s
remove_edge edge-j

controllers none
bare_edge unsigned 192.168.7.8
check "with no signer, the log says so" logged cloud gateway 'no signer for kubernetes.io/kubelet-serving.*cluster-signing'
check "the last good certificate still serves" await 5 reachable
check "requests do not pile up" prints '^1$' count_ours
controllers
check "the signer's return is picked up" await 30 prints 192.168.7.8 certificate_at cp 10.77.0.3:10003

k delete clusterrolebinding edgegate-approve >/dev/null
bare_edge unapproved 192.168.7.9
check "with no right to approve, the log says so" logged cloud gateway 'cannot approve it: .*forbidden.*deploy/rbac.yaml'
k certificate deny "$(ours)" >/dev/null
check "another approver's denial is explained" logged cloud gateway 'it was denied.*another approver.*trying again'

# request NAME ACCOUNT SUBJECT SANS
request() {
  openssl req -new -key "$PKI/admin.key" -subj "$3" -addext "subjectAltName=$4" | jq -Rs --arg name "$1" '{
    apiVersion: "certificates.k8s.io/v1", kind: "CertificateSigningRequest", metadata: {name: $name}, spec: {request: @base64,
    signerName: "kubernetes.io/kubelet-serving", expirationSeconds: 3600, usages: ["digital signature", "server auth"]}}' |
    k --kubeconfig "$LAB/$2.kubeconfig" create --validate=false -f - >/dev/null
}
verdict() { k get csr "$1" -o 'jsonpath=[{.status.conditions[*].type}] {.status.conditions[*].message}'; }

gateway cloud 'issuer: {kind: csr, approve: external}'
check "without the external approver, the log says so" logged cloud gateway 'nobody has approved it.*edgegate approve'
for role in approver directory approve; do
  k create clusterrolebinding "approver-$role" --clusterrole "edgegate-$role" --serviceaccount kubeedge:edgegate-approver >/dev/null
done
account edgegate-approver
request foreign admin /O=system:nodes/CN=system:node:edge-a IP:192.168.1.100
request early cloudcore /O=system:nodes/CN=system:node:later IP:192.168.7.10
request stolen cloudcore /O=system:nodes/CN=system:node:edge-a IP:10.77.0.2
as_pod cp approver edgegate-approver approve
check "the external approver approves the gateway's request" await 20 prints 192.168.7.9 certificate_at cp 10.77.0.3:10003
check "it denies a stolen token the API server's address" await 10 prints '^.Denied. .*belongs to the API server' verdict stolen
check "it leaves someone else's request undecided" prints '^\[\]' verdict foreign
check "it leaves a request for an unknown node undecided" prints '^\[\]' verdict early
bare_edge later 192.168.7.10
check "until the node appears" await 10 prints '^.Approved' verdict early
await 20 prints 192.168.7.10 certificate_at cp 10.77.0.3:10003
stop cp approver
k delete csr foreign early stolen >/dev/null
k apply -f "$REPO/deploy/rbac.yaml" >/dev/null
k delete node newcomer unsigned unapproved later >/dev/null
gateway cloud
await 30 reachable

start cp shell sh -c 'until [ -e /run/rotated ]; do sleep 0.2; done | cat - /etc/hosts | kubectl exec -i web -- cat'
await 10 prints '^1$' metric streams
ca second-ca
cat "$PKI"/{second,server}-ca.crt >"$PKI/roots.crt"
issuer_shown() { on cp openssl s_client -connect 10.77.0.3:10003 -servername edge-a </dev/null 2>/dev/null | openssl x509 -noout -issuer; }
ROOT_CA=$PKI/roots.crt controllers second-ca
await 30 prints 'END.*END' k -n kubeedge get configmap kube-root-ca.crt -o yaml
check "a rotated signing CA takes effect within 10 s" within 10 prints second-ca issuer_shown

leaf second-admin second-ca /O=system:masters/CN=admin clientAuth
second_admin() { anonymous cp https://192.168.1.100:10351/healthz -k --cert "$PKI/second-admin.crt" --key "$PKI/second-admin.key"; }
check "an unknown client CA is refused" prints 'no trusted CA.*status 401' second_admin
cp "$PKI/client-ca.crt" "$PKI/client-ca.original"
cat "$PKI/second-ca.crt" >>"$PKI/client-ca.crt"
await 90 prints 'END.*END' k -n kube-system get configmap extension-apiserver-authentication -o 'jsonpath={.data.client-ca-file}'
check "a new client CA takes effect within 10 s" within 10 prints '^ok' second_admin
cat "$PKI/client-ca.original" >"$PKI/client-ca.crt"

set_tunnel_ca() { k -n kubeedge patch secret casecret -p "{\"data\":{\"cadata\":\"$1\"}}" >/dev/null; }
original=$(k -n kubeedge get secret casecret -o 'jsonpath={.data.cadata}')
set_tunnel_ca "$(echo broken | base64)"
check "a broken tunnel CA leaves the old one in force" logged cloud gateway 'casecret: .*stays in force'
on cp touch /run/rotated
check "an open stream outlives all three" logged cp shell '10.77.0.2 cp'
on cp rm /run/rotated
ca second-edge-ca
set_tunnel_ca "$(openssl x509 -in "$PKI/second-edge-ca.crt" -outform der | base64 -w0)"
check "a tunnel ends when its CA is replaced" logged cloud gateway 'tunnel lost: the CA .* no longer trusted'
check "and its edge is refused from then on" logged cloud gateway 'untrusted peer.*CN=system:node:edge-a.*no trusted CA signed it.*join it again'
set_tunnel_ca "$original"
controllers
check "and the old CAs can come back" await 40 reachable
