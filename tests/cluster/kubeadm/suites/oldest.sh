# shellcheck shell=bash
# What an older Kubernetes judges differently: the signer, and the manifests. It is short, for CI.

check "the chart installs" prints 'Verified: .*edge-a' chart install
check "logs" prints 'hello from edge-a' k logs web
check "exec" exec_works
check "the cluster has signed the node's own certificate" prints 'CN=system:node:edge-a,O' certificate_at cp 192.168.1.100:10350
check "the plain manifests are accepted" k apply --dry-run=server -f "$REPO/deploy/rbac.yaml" -f "$REPO/deploy/relay.yaml" -f "$REPO/deploy/approver.yaml"
check "helm uninstall" uninstall
replace_cloudcore
