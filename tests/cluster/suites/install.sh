# shellcheck shell=bash
# The manifests and the monitoring files.
#   KUBEEDGE_CHART=DIR   KubeEdge's manifests/charts/cloudcore, which also needs helm on PATH

IMAGE=example.com/edgegate:test
cloud() { k -n kubeedge "$@"; }

# chart [HELM_FLAG...]: the real chart's output, or the two objects of it that the install touches
chart() {
  if [[ -n ${KUBEEDGE_CHART:-} ]]; then
    helm template cloudcore "$KUBEEDGE_CHART" --namespace kubeedge --set 'cloudCore.modules.cloudHub.advertiseAddress={10.77.0.3}' "$@"
    return
  fi
  cloud create deployment cloudcore --image cloudcore --dry-run=client -o json | jq '.spec.template.spec.hostNetwork = true'
  echo ---
  cloud create configmap cloudcore --dry-run=client -o json \
    --from-literal $'cloudcore.yaml=modules:\n  cloudHub:\n    enable: true\n  cloudStream:\n    enable: true\n  router:\n    enable: true\n'
}
[[ -n ${KUBEEDGE_CHART:-} ]] || skip "the patch on top of the real chart" "needs KUBEEDGE_CHART; a stand-in is used"

rendered() {
  if [[ -n ${KUBEEDGE_CHART:-} && $(helm version --short) == v4* ]]; then
    HELM_DATA_HOME=$LAB/helm helm plugin install "$REPO/deploy" >/dev/null
    HELM_DATA_HOME=$LAB/helm chart --values "$REPO/deploy/values.yaml" --post-renderer edgegate --post-renderer-args "$IMAGE"
  else
    chart --values "$REPO/deploy/values.yaml" | "$REPO/deploy/post-render" "$IMAGE"
  fi
}
containers() { cloud get deployment cloudcore -o json | jq -r '[.spec.template.spec.containers[] | "\(.name)=\(.image)"] | sort | join(" ")'; }
settings() { cloud get configmap cloudcore -o 'jsonpath={.data.cloudcore\.yaml}'; }
# Nothing runs Deployments here, so the wait for the rollout is what ends it.
install() { fails_with 'cloudcore has not come back' on cp env TIMEOUT=1s "$REPO/deploy/install" "$@"; }

touched() { chart --show-only templates/deployment_cloudcore.yaml --show-only templates/configmap_cloudcore.yaml; }
touched | cloud apply -f - >/dev/null
before=$(containers)$(settings)
check "deploy/install adds the sidecar" eval "install $IMAGE && prints '^cloudcore=[^ ]* edgegate=$IMAGE\$' containers"
check "and turns cloudStream off, and nothing else" prints $'^[0-9c]+\n< +enable: true\n---\n> +enable: false$' \
  eval "diff <(touched | cloud create --dry-run=client -f - -o json | jq -r '.data[\"cloudcore.yaml\"] // empty' | grep .) <(settings | grep .) || true"
check "twice is the same as once" eval "install $IMAGE && prints '^cloudcore=[^ ]* edgegate=$IMAGE\$' containers"
install --undo
check "--undo is the way back" test "$(containers)$(settings)" == "$before"

cloud delete deployment/cloudcore configmap/cloudcore >/dev/null
# As Helm does, this fills in the namespace only where an object has none.
jq '.contexts[0].context.namespace = "kubeedge"' "$KUBECONFIG" >"$LAB/release.kubeconfig"
rendered >"$LAB/release.yaml"
release() { k --kubeconfig "$LAB/release.kubeconfig" "$1" -f "$LAB/release.yaml"; }
check "the post-renderer's output applies" release apply
check "it adds the sidecar" prints "edgegate=$IMAGE" containers
check "and its rights" prints yes k auth can-i create subjectaccessreviews --as system:serviceaccount:kubeedge:cloudcore
release delete >/dev/null
k apply -f "$REPO/deploy/rbac.yaml" >/dev/null
account cloudcore
for manifest in relay approver; do
  check "deploy/$manifest.yaml applies" k apply --validate=strict -f "$REPO/deploy/$manifest.yaml"
done
gateway cloud
check "the gateway works with those rights and no file" await 40 reachable

MONITORING=$REPO/deploy/monitoring
check "promtool accepts the alert rules" promtool check rules "$MONITORING/alerts.yaml"
check "and they fire when they should" promtool test rules "$REPO/tests/cluster/alerts-test.yaml"
jq '{groups: [{name: "dashboard", rules: [.panels[].targets[] | {record: "panel", expr: (.expr | sub("[$]__rate_interval"; "1m"))}]}]}' \
  "$MONITORING/dashboard.json" >"$LAB/panels.yaml"
check "the dashboard's queries parse" promtool check rules --lint=none "$LAB/panels.yaml"
metric_names() { grep -ohE 'edgegate_[a-z_]+' "$@" | sort -u; }
on cloud curl -fsS http://127.0.0.1:10005/metrics >"$LAB/metrics"
check "both use only metrics that exist" prints '^$' comm -23 <(metric_names "$MONITORING"/*) <(metric_names "$LAB/metrics")
