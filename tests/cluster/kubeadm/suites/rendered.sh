# shellcheck shell=bash
# The chart without Helm's help: as rendered files, and with mistakes in its values.

has_control_link
stock=$(cloudcore_state)
# Flux appends a digest to a chart's version.
h package "$CHART" --version "1.2.3+$(printf 'abc%.0s' {1..30})" --destination "$LAB/package" >/dev/null
values=("${IMAGE_VALUES[@]}")
! has_shared_identity || values+=(--set settings.tunnel.allowSharedIdentity=true)
on cp env HOME="$LAB" KUBECONFIG=/nowhere "${HELM:-helm}" template edgegate "$LAB"/package/*.tgz -n kubeedge "${values[@]}" >"$LAB/rendered.yaml"
versions() { k get -f "$LAB/rendered.yaml" -o json | jq -c '.items[] | [.kind, .metadata.name, (.metadata.generation // .metadata.resourceVersion)]'; }

check "the rendered files apply" eval "k apply -f $LAB/rendered.yaml && settled"
check "and are a full install" await 30 exec_works
await 60 prints 'Succeeded|Failed' cloud get pod edgegate-doctor -o 'jsonpath={.status.phase}'
before=$(versions)
check "applying them again" k apply -f "$LAB/rendered.yaml"
check "changes nothing" diff <(echo "$before") <(versions)
may() { k auth can-i --as system:serviceaccount:kubeedge:edgegate-doctor -n kubeedge "$@"; }
check "doctor's account may list nodes" prints '\byes$' may list nodes
for right in 'get secrets/casecret' 'create pods --subresource exec' 'get nodes --subresource proxy'; do
  # shellcheck disable=SC2086 # several words
  check "but not $right" fails_with '\bno$' may $right
done
check "the rules, the keys and the objects can be seen" prints 'edgegate.*json.*deployment.apps/edgegate' eval "rules; find $LAB/{cp,cloud}/root/var/lib/edgegate -type f; objects"
tunnels=$(tunnels_at_cloud_stream)
check "kubectl delete" k delete --wait=false -f "$LAB/rendered.yaml"
check "the edge is back on cloudStream within 15 s" within 15 has_more_tunnels_than "$tunnels"
gone
check "no rule is left" lacks 'edgegate|EDGEGATE' rules
check "no key is left" lacks . find "$LAB"/{cp,cloud}/root/var/lib/edgegate -type f
check "no object is left" await 30 lacks edgegate objects

check "an install with --no-hooks works" eval 'chart install --no-hooks && await 30 exec_works'
upgrade() { h upgrade edgegate "$CHART" --reuse-values "$@"; }
check "a wrong key is refused" fails_with limts upgrade --set settings.limts.drain=3s
check "a value of the earlier chart is refused, with the step to take" fails_with 'Nothing has been changed.*helm get values' upgrade --set hostNetwork=true
check "an older Kubernetes is told the minimum" fails_with '>=1.22' h template "$CHART" "${IMAGE_VALUES[@]}" --kube-version 1.21.14
quietly upgrade --set settings.log.level=loud
check "doctor names a wrong value" fails_with 'BROKEN +settings .*loud.* is not one of' doctor
read -r host process < <(process_of app.kubernetes.io/component=gateway,edgegate/revision="$(cloud get pods -l app.kubernetes.io/component=gateway \
  --sort-by .metadata.creationTimestamp -o 'jsonpath={.items[0].metadata.labels.edgegate/revision}')")
on "$host" sh -c "kill -KILL $process"
check "the old gateway serves on, even after a crash" await 60 exec_works
quietly uninstall
check "cloudcore noticed none of it" diff <(echo "$stock") <(cloudcore_state)
