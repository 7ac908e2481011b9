# shellcheck shell=bash
# The requests with which scenarios and benchmarks look at a lab.

# logged HOST NAME PATTERN
logged() { await 20 grep -qE "$3" "$LAB/$1/$2.log" || { tail -n 5 "$LAB/$1/$2.log"; return 1; }; }

# protocol websocket|spdy COMMAND...: which of its two kubectl speaks
protocol() {
  local websockets=false
  [[ $1 == spdy ]] || websockets=true
  KUBECTL_REMOTE_COMMAND_WEBSOCKETS=$websockets KUBECTL_PORT_FORWARD_WEBSOCKETS=$websockets "${@:2}"
}

# certificate_at HOST ADDRESS:PORT [S_CLIENT_FLAG...]: its subject and SANs, verified
certificate_at() {
  on "$1" timeout 10 openssl s_client -connect "$2" -CAfile "$PKI/server-ca.crt" -verify_return_error "${@:3}" </dev/null 2>/dev/null |
    openssl x509 -noout -subject -nameopt RFC2253 -ext subjectAltName
}

# kubelet HOST URL [CURL_FLAG...]: a verified request with the API server's certificate
kubelet() { anonymous "$@" --cert "$PKI/kubelet-client.crt" --key "$PKI/kubelet-client.key"; }
anonymous() { on "$1" curl -sS --max-time 10 --path-as-is --cacert "$PKI/server-ca.crt" -w ' status %{http_code}' "${@:2}"; }

# who_answers ADDRESS:PORT COMMAND...: cloudStream, gateway or nobody, to an anonymous caller for edge-a that COMMAND runs
who_answers() {
  case $("${@:2}" curl -gksSv --max-time 2 --connect-to "::$1" https://edge-a/healthz 2>&1) in
    *'CN=rcgen'* | *'CN=system:node:'*) echo gateway ;;
    *'subject:'*) echo cloudStream ;;
    *) echo nobody ;;
  esac
}

# only_edge_a VERBS: gives the account `neighbour` those verbs on edge-a's node proxy
only_edge_a() {
  account neighbour
  k create clusterrole neighbour --verb "$1" --resource nodes/proxy --resource-name edge-a --dry-run=client -o json | k apply -f -
  k create clusterrolebinding neighbour --clusterrole neighbour --serviceaccount kubeedge:neighbour --dry-run=client -o json | k apply -f -
  await 10 k --kubeconfig "$LAB/neighbour.kubeconfig" get --raw /api/v1/nodes/edge-a/proxy/healthz
} >/dev/null

# upgrade_via_edge_a METHOD PATH: as that account
upgrade_via_edge_a() {
  anonymous cp "$API/api/v1/nodes/edge-a/proxy/$2" -X "$1" --http1.1 --max-time 2 -H "Authorization: Bearer $(cat "$LAB/neighbour.token")" \
    -H 'Connection: Upgrade' -H 'Upgrade: SPDY/3.1' -H 'X-Stream-Protocol-Version: portforward.k8s.io'
}

# certificate_request NAME NODE IP: prints one in the form that the gateway makes
certificate_request() {
  openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout "$PKI/request.key" \
    -subj "/O=system:nodes/CN=system:node:$2" -addext "subjectAltName=IP:$3" 2>/dev/null |
    jq -Rs --arg name "$1" '{apiVersion: "certificates.k8s.io/v1", kind: "CertificateSigningRequest",
      metadata: {name: $name, labels: {lab: ""}}, spec: {request: @base64, signerName: "kubernetes.io/kubelet-serving",
      expirationSeconds: 3600, usages: ["digital signature", "server auth"]}}'
}

exec_works() { [[ $(k exec "${1:-web}" -- echo hi) == hi ]]; }

# bind NAME VERBS RESOURCES: gives that right to the user and the service account of that name
bind() {
  k create clusterrole "lab-$1" --verb "$2" --resource "$3"
  k create clusterrolebinding "lab-$1" --clusterrole "lab-$1" --user "$1" --serviceaccount "kubeedge:$1"
} >/dev/null

follow_logs() {
  start cp follower kubectl logs -f web
  logged cp follower hello
}

prometheus_value() { on cloud curl -fsS http://127.0.0.1:9090/api/v1/query --data-urlencode "query=$1" | jq -r '.data.result[0].value[1]'; }

# go_test NAME: runs that test of tests/clients/go on the API server's host
go_test() { on cp env PKI="$PKI" DIFFERENCES="$REPO/docs/kubelet.md" "$CLIENTS/go.test" -test.run "^$1"; }
