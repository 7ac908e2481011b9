# shellcheck shell=bash
# The image, on a containerd of the host `cloud`. It needs Debian's containerd, runc, buildah and mmdebstrap.

IMAGE=example.com/edgegate:test

# contained [CTR_FLAG...] IMAGE NAME [COMMAND...]: on the host `cloud`, with a read-only root
contained() { on cloud ctr -n k8s.io run --rm --read-only="${READ_ONLY:-true}" --net-host --mount type=tmpfs,src=tmpfs,dst=/tmp "$@"; }
# image_serves [CTR_FLAG...]
image_serves() {
  local account=$LAB/cloud/account
  mkdir -p "$account"
  cp "$LAB/cloudcore.token" "$account/token"
  cp "$PKI/server-ca.crt" "$account/ca.crt"
  echo kubeedge >"$account/namespace"
  stop cloud gateway
  contained --env KUBERNETES_SERVICE_HOST=10.77.0.2 --env KUBERNETES_SERVICE_PORT=6443 "$@" \
    --mount "type=bind,src=$account,dst=/var/run/secrets/kubernetes.io/serviceaccount,options=rbind:ro" "$IMAGE" gateway &
  await 40 reachable && on cloud sh -c 'ps -o uid= -C edgegate' | grep -q 65532
  local status=$?
  on cloud ctr -n k8s.io task kill gateway
  wait
  return $status
}
# The image's files as root, since this ctr cannot override an image's user.
image_relays() {
  [[ -d $LAB/cloud/rootfs ]] || "$REPO/docker/assemble" "$BUILD/edgegate" "$LAB/cloud/rootfs" "$REPO/target/debian-root"
  contained --cap-add CAP_NET_ADMIN --env PATH=/usr/bin:/usr/sbin --mount "type=bind,src=$LAB,dst=$LAB,options=rbind:ro" --mount type=tmpfs,src=tmpfs,dst=/run --rootfs "$LAB/cloud/rootfs" relay \
    edgegate relay --kubeconfig "$KUBECONFIG" --backend "$1" &
  await 20 prints 'CN=system:node:edge-a' certificate_at cloud 192.168.1.100:10351
  local status=$?
  on cloud ctr -n k8s.io task kill relay
  wait
  return $status
}

if ! running cloud containerd; then
  private cloud /var/lib/containerd /opt/containerd
  printf '%s\n' 'version = 2' 'disabled_plugins = ["io.containerd.grpc.v1.cri"]' >"$LAB/cloud/containerd.toml"
  start cloud containerd containerd --config "$LAB/cloud/containerd.toml"
fi
check "the image builds" "$REPO/docker/build-archive" "$BUILD/edgegate" "$LAB/edgegate.tar" "$IMAGE"
await 30 on cloud ctr -n k8s.io images import "$LAB/edgegate.tar"
check "it runs the demo" prints 'hello from edge-a' contained "$IMAGE" demo edgegate demo
command install -d -m 777 "$LAB/cloud/empty-dir"
check "it serves an edge, as non-root with a read-only root" image_serves --mount "type=bind,src=$LAB/cloud/empty-dir,dst=/var/lib/edgegate,options=rbind:rw"
READ_ONLY=false check "and with no volume for its state" image_serves
gateway cloud
for backend in nftables iptables iptables-legacy; do
  check "it relays with $backend" image_relays "$backend"
done
await 40 reachable
