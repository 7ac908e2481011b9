# shellcheck shell=bash
# cloudcore on the pod network behind its Service: the sidecar there, and the chart behind a Service of its own.

# never_out_of_service COMMAND...
never_out_of_service() {
  start cp endpoints kubectl -n kubeedge get endpoints cloudcore --watch -o 'jsonpath=[{.subsets[*].addresses[*].ip}]{"\n"}'
  logged cp endpoints '^\[10' && "$@" && sleep 1 && stop cp endpoints && lacks '^\[\]' cat "$LAB/cp/endpoints.log"
}

move_cloudcore pod
upgrade_cloudcore --set-json 'cloudCore.strategy={"rollingUpdate":{"maxSurge":1,"maxUnavailable":0}}' --set cloudCore.modules.cloudStream.enable=false
replace_cloudcore
check "the chart's default is refused, with both ways round" fails_with 'Problem \(host-network\).*hostNetwork=false.*deploy/install' chart install
check "behind its own Service, it installs" chart upgrade --set hostNetwork=false --set service.type=NodePort --set service.nodePort=30014 --set hooks.verify=false
TUNNEL_PORT=30014 start_edge edge-a
check "an edge that dials that Service has logs" await 60 reachable
check "with its own certificate" await 10 prints 'CN=system:node:edge-a,O' certificate_at cp 192.168.1.100:10350
check "an upgrade there leaves logs down for at most 5 s" logs_stay_up 5 h upgrade edgegate "$CHART" --reuse-values --set image.tag=2 --set hooks.verify=true
quietly uninstall
start_edge edge-a

check "the post-renderer does not have a healthy pod killed first" lacks maxSurge \
  eval "h template cloudcore $CLOUDCORE_CHART -f $REPO/deploy/values.yaml --set cloudCore.hostNetWork=false | $REPO/deploy/post-render $IMAGE:1"
sidecar_settings 'limts: {drain: 3s}'
check "with a typo in the settings, deploy/install never empties cloudcore's Service" never_out_of_service sidecar "$IMAGE:1"
check "/readyz names the typo" await 30 prints 'did you mean "limits".*status 503' health /readyz
check "and so does doctor" await 60 fails_with 'BROKEN +settings .*did you mean "limits".*Fix: Correct the ConfigMap edgegate' doctor
check "the edge has its control link" has_control_link
link=$(control_link)
sidecar_settings 'limits: {streamsPerNode: 99}'
# Any change to the pod has the kubelet refresh its volumes at once.
cloud annotate pods -l kubeedge=cloudcore --overwrite "lab/nudge=$RANDOM" >/dev/null
plain_relay
register_cloudcore
check "corrected settings take effect" await 100 reachable
check "with no restart, and the control link unbroken" test "$(restarts) $(control_link)" == "0 $link"

on_new_pod() { await 30 prints 'did you mean "limits"' health /readyz; }
sidecar_settings 'limts: {}'
check "the settings survive a reinstall with a new image" eval "never_out_of_service sidecar $IMAGE:2 && on_new_pod"
cloud delete -f "$REPO/deploy/relay.yaml" >/dev/null
check "--undo restores the earlier value, which was off" eval "sidecar --undo && prints '^false\$' cloud_stream_setting"
cloud delete configmap edgegate >/dev/null
upgrade_cloudcore --set cloudCore.modules.cloudStream.enable=true --set-json 'cloudCore.strategy={"rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}'
move_cloudcore host
