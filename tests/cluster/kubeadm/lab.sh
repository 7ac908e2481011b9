# shellcheck shell=bash
# The kubeadm lab: a cluster, cloudcore from its Helm chart, the pod `web` on `edge-a`, and
# edgegate's image on both cloud hosts. edgegate itself is not installed.

# shellcheck source=tests/cluster/lib/lab.sh
source "$(dirname "${BASH_SOURCE[0]}")/../lib/lab.sh"
# shellcheck source=tests/cluster/kubeadm/cluster.sh
source "$REPO/tests/cluster/kubeadm/cluster.sh"
# shellcheck source=tests/cluster/kubeadm/network.sh
source "$REPO/tests/cluster/kubeadm/network.sh"

K8S_BIN=${K8S_BIN:-$REPO/target/tools/bin}
export PATH=$K8S_BIN:$PATH
IMAGE=lab.invalid/edgegate
# Without KubeEdge's programs, a small chart of the same shape takes their place.
CLOUDCORE_CHART=$REPO/tests/cluster/kubeadm/stand-in
[[ -z ${KUBEEDGE_BIN:-} ]] || CLOUDCORE_CHART=${KUBEEDGE_CHART:?set it to manifests/charts/cloudcore of that KubeEdge release}
# shellcheck source=tests/cluster/kubeadm/steps.sh
source "$REPO/tests/cluster/kubeadm/steps.sh"

h() { on cp env HOME="$LAB" "${HELM:-helm}" -n kubeedge "$@"; }
cloud() { k -n kubeedge "$@"; }
is_helm_4() { [[ $(h version --short) == v4* ]]; }
rolled_out() { PATIENCE=200 cloud rollout status "$1" >/dev/null; }

cloudcore_images() {
  local tag
  tag=$(awk '/^ *tag:/ { gsub(/"/, ""); print $2; exit }' "$CLOUDCORE_CHART/values.yaml")
  if [[ -n ${KUBEEDGE_BIN:-} ]]; then
    ln -sf "$KUBEEDGE_BIN/iptablesmanager" "$LAB/iptables-manager"
    image cloudcore "docker.io/kubeedge/cloudcore:$tag" '["cloudcore"]' nft "$KUBEEDGE_BIN/cloudcore"
    image iptables-manager "docker.io/kubeedge/iptables-manager:$tag" '["iptables-manager"]' legacy "$LAB/iptables-manager"
    import cp iptables-manager
    import cloud iptables-manager
  else
    image cloudcore "lab.invalid/cloudcore:$tag" '["cloudcore"]' none "$CLOUDCORE_CHART/cloudcore" /usr/bin/socat
  fi
  import cp cloudcore
  import cloud cloudcore
}

# With the tags 1 and 2, so that an upgrade replaces every pod.
edgegate_image() {
  local name
  edgegate_archive "$BUILD/edgegate" "$IMAGES/edgegate.tar" "$IMAGE:1"
  for name in cp cloud; do
    import "$name" edgegate
    on "$name" ctr -n k8s.io images tag --force "$IMAGE:1" "$IMAGE:2" >/dev/null
  done
}

install_cloudcore() {
  local values=(--set "cloudCore.modules.cloudHub.advertiseAddress[0]=$(address_of "$HUB")" --set "iptablesManager.mode=${IPTABLES_MODE:-external}")
  [[ $HUB != cp ]] || values+=(--set-json 'cloudCore.tolerations=[{"operator":"Exists"}]' --set 'cloudCore.nodeSelector.kubernetes\.io/hostname=cp')
  k create namespace kubeedge >/dev/null
  deny_by_default
  if [[ -z ${KUBEEDGE_BIN:-} ]]; then
    kubeedge
    cloudcore "$HUB"
  fi
  h install cloudcore "$CLOUDCORE_CHART" "${values[@]}" >/dev/null
  rolled_out deployment/cloudcore
}

up() {
  [[ ! -e $LAB ]] || { echo "$LAB exists; run 'tests/cluster/lab down' first" >&2; return 1; }
  mkdir -p "$LAB"
  kubeadm_cluster
  cloudcore_images
  edgegate_image
  # The kubelet deletes a pod's log with the pod. A hard link keeps it, for the check that nothing has panicked.
  mkdir "$LAB/pod-logs"
  start cp pod-logs sh -c "while sleep 1; do cp -rln $LAB/*/root/var/log/pods/*_edgegate* $LAB/pod-logs; done 2>/dev/null"
  install_cloudcore
  edge edge-a 11 192.168.1.100
  pod web edge-a
  # The simulated edge has no control link, so this holds one and redials it.
  [[ -n ${KUBEEDGE_BIN:-} ]] || start edge-a control-link sh -c "while :; do socat -u TCP:$(address_of "$HUB"):10000 /dev/null; sleep 0.2; done"
}
