# shellcheck shell=bash
# The sidecar on the host's network, and the chart's takeover from it.

settled() {
  rolled_out deployment/cloudcore
  await 60 prints '^1$' eval 'cloud get pods -l kubeedge=cloudcore -o name | wc -l'
  register_cloudcore
  has_control_link
}
! has_shared_identity || sidecar_settings 'log: {level: info}'
check "deploy/install" sidecar "$IMAGE:1"
check "deploy/relay.yaml is accepted" plain_relay
settled
check "logs" await 60 reachable
check "cloudcore's container comes first" prints '^cloudcore$' cloudcore_pod '.spec.containers[0].name'
check_real "cloudcore's account, which the sidecar shares, reads every Secret" k auth can-i get secrets -A --as system:serviceaccount:kubeedge:cloudcore

follow_logs
old_pod_goes() { PATIENCE=60 cloud delete pods -l kubeedge=cloudcore; }
check "with logs -f open, the drain does not hold cloudcore's pod" within 8 old_pod_goes
settled

await 60 reachable
edit_record '.ipTunnelPort = {}'
check "with the tunnelport entry gone, /readyz fails" await 10 prints 'tunnelport record.*status 503' health /readyz
check "the alert's metric shows it" prints '^0$' metric kubelet_port "$HUB"
check "and doctor names the fix" names no-port 'Restart cloudcore'
replace_cloudcore
settled
check "which works" await 60 reachable
[[ -n ${KUBEEDGE_BIN:-} ]] || edit_record '.ipTunnelPort[] = 10353'
check "doctor says that the port has risen, and what stops it" await 60 prints 'warning +tunnelport .*has risen.*With the chart' doctor

upgrade_cloudcore
replace_cloudcore
check "after a helm upgrade and a restart, cloudcore gets its ports" await 30 cloud_stream_answers
check "and has never crashed" prints '^0$' restarts
check "/readyz says why" prints 'cloudStream on.*status 503' health /readyz
check "and so does an Event" await 10 prints 'CloudStreamOn' cloud get events
check "doctor names the fix" names cloudstream-on deploy/install
check "which works" eval "sidecar $IMAGE:1 && settled && await 60 reachable"

sidecar_settings 'limits: {streamsPerNode: 99}'
check "a takeover that would lose a setting is refused" fails_with 'Problem \(sidecar-settings\).*settings.limits.streamsPerNode' chart install
check "and uninstalling that release leaves the sidecar working" eval 'uninstall && reachable && prints "^false$" cloud_stream_setting'
check "the chart takes over" prints 'remove the sidecar.*Verified' chart install --set settings.limits.streamsPerNode=99
check "exec" exec_works
check "the sidecar is gone" prints '^1$' cloudcore_pod '.spec.containers | length'
check "and so are its rights and its relay" await 30 lacks '(role.*/edgegate(-directory|-approve)?|edgegate-relay.*)$' objects
check "deploy/install then points to the chart" fails_with 'the chart is installed' sidecar "$IMAGE:1"
check "helm uninstall goes back to cloudStream" eval 'uninstall && await 30 cloud_stream_answers'
replace_cloudcore

post_render() {
  local renderer=$REPO/deploy/post-render
  ! is_helm_4 || renderer=edgegate
  h upgrade cloudcore "$CLOUDCORE_CHART" --reuse-values -f "$REPO/deploy/values.yaml" --post-renderer "$renderer" --post-renderer-args "$IMAGE:1" "$@"
}
flags=()
if is_helm_4; then
  on cp env HOME="$LAB" "${HELM:-helm}" plugin install "$REPO/deploy" >/dev/null
  # Any other writer of the ConfigMap causes the conflict, and cloudcore itself is one.
  cloud patch configmap cloudcore --type merge -p "$(cloudcore_settings | jq -Rs '{data: {"cloudcore.yaml": (. + "\n# edited\n")}}')" >/dev/null
  check "without --force-conflicts, Helm 4 applies only half of the post-renderer's output" fails_with conflict post_render
  settled
  check "yet cloudcore runs, with the sidecar" prints '^2 0$' cloudcore_pod '"\(.spec.containers | length) \([.status.containerStatuses[].restartCount] | add)"'
  check "and doctor exits 1 with the fix" names cloudstream-on --force-conflicts
  flags=(--force-conflicts)
else
  skip "Helm 4's half-applied upgrade" "needs Helm 4"
fi
check "the documented post-renderer command" post_render "${flags[@]}"
replace_cloudcore
plain_relay
settled
check "leads to working logs" await 60 reachable

cloud delete -f "$REPO/deploy/relay.yaml" >/dev/null
cloud delete configmap edgegate >/dev/null
cloud patch deployment cloudcore --patch 'spec: {strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}}' >/dev/null
upgrade_cloudcore --set cloudCore.modules.cloudStream.enable=true --set-json 'cloudCore.strategy={"rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}'
rolled_out deployment/cloudcore
check "an upgrade without it removes the sidecar" await 60 cloud_stream_answers
