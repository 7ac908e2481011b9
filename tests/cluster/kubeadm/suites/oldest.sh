# shellcheck shell=bash
# What an older Kubernetes judges differently: the signer, EndpointSlices and the manifests. It is short, for CI.

check "the chart installs" chart install
check "logs" await 30 prints 'hello from edge-a' k logs web
check "exec" exec_works
check "the cluster has signed the node's own certificate" prints 'CN=system:node:edge-a,O' certificate_at cp 192.168.1.100:10350
check "helm test passes" prints 'ok +edged' h test edgegate --logs
check "an upgrade leaves logs down for at most 5 s" logs_stay_up 5 chart upgrade --set image.tag=2
check "the rights for a host are accepted" k apply --dry-run=server -f "$REPO/deploy/rbac.yaml"
check "the rules can be seen" prints edgegate rules
check "helm uninstall" uninstall
check "leaves none" lacks 'edgegate|EDGEGATE' rules
cloud delete pod edgegate-doctor >/dev/null
