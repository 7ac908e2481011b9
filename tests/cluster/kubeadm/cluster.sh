# shellcheck shell=bash
# A kubeadm cluster with real kubelets, kube-proxy and kubelet verification: the tainted control
# plane `cp` and the worker `cloud`. There is no cluster DNS, and etcd runs outside kubeadm.

kubernetes_minor() { kubeadm version -o short | cut -d. -f2; }

# cloud_host NAME N. The overlays keep kubeadm and the kubelet off the machine's own folders.
cloud_host() {
  local dir
  host "$1" "$2"
  for dir in /opt /usr/libexec; do
    mkdir -p "$LAB/$1/overlay$dir"/{upper,work}
    on "$1" mount -t overlay overlay -o "lowerdir=$dir,upperdir=$LAB/$1/overlay$dir/upper,workdir=$LAB/$1/overlay$dir/work" "$dir"
  done
  container_runtime "$1" "10.80.$2.0/24${DUAL_STACK:+,fd80:0:0:$2::/64}"
  private "$1" /etc/kubernetes /var/lib/edgegate
  on "$1" sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
}

# There is no systemd, so this waits for kubeadm's files and starts the kubelet as its unit would.
kubelet_when_ready() {
  await 120 test -s "$LAB/$1/root/var/lib/kubelet/kubeadm-flags.env" -a -s "$LAB/$1/root/var/lib/kubelet/config.yaml"
  # shellcheck disable=SC2016 # for the inner shell
  start "$1" kubelet sh -c '. /var/lib/kubelet/kubeadm-flags.env; exec kubelet $KUBELET_KUBEADM_ARGS --config=/var/lib/kubelet/config.yaml \
    --enforce-node-allocatable= --node-ip="$0" \
    --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf' \
    "$(address_of "$1")${DUAL_STACK:+,$(ipv6_of "$1")}"
}

# extra_args NAME=VALUE...: in the form that this kubeadm wants
extra_args() {
  jq -nc --argjson minor "$(kubernetes_minor)" '$ARGS.positional | map(capture("(?<name>[^=]*)=(?<value>.*)"))
    | if $minor < 31 then from_entries else . end' --args "$@"
}

# With TWO_CAS, kubelets' serving certificates have a CA of their own, as on k3s.
kubeadm_settings() {
  local api=kubeadm.k8s.io/v1beta4 pki=/etc/kubernetes/pki serving=ca controllers=(leader-elect=false) signer
  (($(kubernetes_minor) >= 31)) || api=kubeadm.k8s.io/v1beta3
  if [[ -n ${TWO_CAS:-} ]]; then
    serving=server-ca
    controllers+=(cluster-signing-{cert,key}-file= cluster-signing-kubelet-serving-{"cert-file=$pki/$serving.crt","key-file=$pki/$serving.key"})
    for signer in kubelet-client kube-apiserver-client legacy-unknown; do
      controllers+=("cluster-signing-$signer-"{"cert-file=$pki/ca.crt","key-file=$pki/ca.key"})
    done
  fi
  # The simulated edge sends no heartbeats.
  [[ -n ${KUBEEDGE_BIN:-} ]] || controllers+=(node-monitor-grace-period=24h)
  cat <<YAML
apiVersion: $api
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 10.77.0.2}
nodeRegistration: {imagePullPolicy: Never, criSocket: "unix:///run/containerd/containerd.sock"}
skipPhases: [preflight, addon/coredns]
---
apiVersion: $api
kind: ClusterConfiguration
kubernetesVersion: $(kubeadm version -o short)
imageRepository: lab.invalid
etcd: {external: {endpoints: ["http://127.0.0.1:2379"]}}
networking: {podSubnet: "10.80.0.0/16${DUAL_STACK:+,fd80::/56}", serviceSubnet: "10.96.0.0/12${DUAL_STACK:+,fd96::/112}"}
apiServer: {certSANs: [10.77.0.100], extraArgs: $(extra_args "kubelet-certificate-authority=$pki/$serving.crt")}
controllerManager: {extraArgs: $(extra_args "${controllers[@]}")}
scheduler: {extraArgs: $(extra_args leader-elect=false)}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: [none]
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
resolvConf: /etc/resolv.conf
serverTLSBootstrap: true
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
# Zeros leave the machine's conntrack settings alone.
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
oomScoreAdj: 0
YAML
}

approve_kubelets() {
  local name
  for name in $(k get csr -o name); do k certificate approve "$name"; done
  k get --raw /api/v1/nodes/cp/proxy/healthz && k get --raw /api/v1/nodes/cloud/proxy/healthz
}

kubeadm_cluster() {
  local name version pki=$LAB/cp/root/etc/kubernetes/pki
  version=$(kubeadm version -o short)
  for name in kube-apiserver kube-controller-manager kube-scheduler; do image "$name" "lab.invalid/$name:$version" null none "$K8S_BIN/$name"; done
  image kube-proxy "lab.invalid/kube-proxy:$version" null nft "$K8S_BIN/kube-proxy"
  network
  # The bridge refuses at once what a real network would let time out, but not what one host routes to another.
  ip netns exec egt-net sh -ec 'sysctl -qew net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=0; ip route add 192.168.0.0/16 dev br0
    iptables -A FORWARD -d 192.168.0.0/16 -p tcp -j REJECT --reject-with tcp-reset'
  cloud_host cp 2
  cloud_host cloud 3
  connect_host cp 2 3
  connect_host cloud 3 2
  import cp kube-apiserver kube-controller-manager kube-scheduler kube-proxy
  import cloud kube-proxy
  start cp etcd etcd --data-dir "$LAB/cp/etcd" --unsafe-no-fsync
  mkdir -p "$PKI" "$pki"
  [[ -z ${TWO_CAS:-} ]] || { ca server-ca && cp "$PKI"/server-ca.* "$pki"; }
  kubeadm_settings >"$LAB/kubeadm.yaml"
  kubelet_when_ready cp &
  on cp kubeadm init --config "$LAB/kubeadm.yaml" >"$LAB/init.log" 2>&1
  wait $!
  [[ -n ${TWO_CAS:-} ]] || { cp "$pki/ca.crt" "$PKI/server-ca.crt" && cp "$pki/ca.key" "$PKI/server-ca.key"; }
  cp "$LAB/cp/root/etc/kubernetes/admin.conf" "$KUBECONFIG"
  k -n kube-system patch daemonset kube-proxy -p 'spec: {template: {spec: {affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution:
    {nodeSelectorTerms: [{matchExpressions: [{key: node-role.kubernetes.io/edge, operator: DoesNotExist}]}]}}}}}}' >/dev/null
  kubelet_when_ready cloud &
  # shellcheck disable=SC2046 # the words of a command
  on cloud $(on cp kubeadm token create --print-join-command) --cri-socket unix:///run/containerd/containerd.sock --skip-phases preflight >"$LAB/join.log" 2>&1
  wait $!
  await 90 approve_kubelets
}
