# shellcheck shell=bash
# What stops an install before it has changed anything.

untouched() { echo "$(cloudcore_settings) $(cloudcore_pod .metadata.uid) $(restarts) $(control_link) $(gateway_pods)"; }
has_control_link
before=$(untouched)

# refused PATTERN [HELM_FLAG...]
refused() { fails_with "$1" chart upgrade "${@:2}" && [[ $(untouched) == "$before" ]]; }

check "a wrong key in the settings" refused 'limts' --set settings.limts.drain=3s
check "a wrong value in the settings" refused 'nothing was changed.*loud.* is not one of' --set settings.log.level=loud
printf '\xef\xbb\xbflog:\r\n  levle: info\r\n' >"$LAB/typo.yaml"
if ! has_shared_identity; then
  check "a wrong key in a settings file" refused 'did you mean .{1,2}level' --set-file "settings=$LAB/typo.yaml"
fi
check "a file that the settings name and no volume holds" refused 'cannot read /nowhere.crt' --set settings.clients.caFile=/nowhere.crt
check "no signer" refused 'Problem \(signer\).*nothing has signed it.*--cluster-signing' --set settings.issuer.signerName=example.com/nobody
check "an older Kubernetes is told the minimum" fails_with '>=1.22' h template "$CHART" "${IMAGE_VALUES[@]}" --kube-version 1.21.14

jq -n '{apiVersion: "v1", kind: "Node", metadata: {name: "veteran", labels: {"node-role.kubernetes.io/edge": ""}},
  status: {nodeInfo: {kubeletVersion: "v1.22.6-kubeedge-v1.11.1"}}}' | k create --validate=false -f - >/dev/null
check "an edge older than 1.16" refused 'Problem \(old-edges\).*veteran.*--set settings.tunnel.allowSharedIdentity=true' \
  --set settings.tunnel.allowSharedIdentity=false
k delete node veteran >/dev/null

check "a dry run prints the plan" prints 'Would do: set cloudStream off.*Would do: restart cloudcore' \
  on cp edgegate install prepare --dry-run --skip old-edges
check "and changes nothing" test "$(untouched)" == "$before"
check "uninstalling a refused release changes nothing either" eval "uninstall && [[ \$(untouched) == \"\$before\" ]]"
check "and leaves nothing" await 30 lacks edgegate objects
