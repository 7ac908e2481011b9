# shellcheck shell=bash
# containerd on a host, and images for it. Images are built here and imported.

IMAGES=$LAB/images

# image NAME TAG ENTRYPOINT_JSON legacy|nft|none [PROGRAM...]: busybox, the programs, iptables of that kind, and their libraries
image() {
  local dir root applet programs=("${@:5}")
  [[ ! -f $IMAGES/$1.tar ]] || return 0
  dir=$IMAGES/$1 root=$IMAGES/$1/root
  mkdir -p "$root"/{bin,tmp,etc,run,usr/local/bin,usr/sbin}
  chmod 1777 "$root/tmp"
  cp /bin/busybox "$root/bin/"
  for applet in $(/bin/busybox --list | grep -vx busybox); do ln -s busybox "$root/bin/$applet"; done
  ((${#programs[@]} == 0)) || cp -L "${programs[@]}" "$root/usr/local/bin/"
  if [[ $4 != none ]]; then
    local tools=(/usr/sbin/{"xtables-$4-multi",conntrack,nft} /usr/lib/*/xtables/*.so)
    cp --parents -L "${tools[@]}" /etc/protocols "$root"
    for applet in {ip,ip6}tables{,-save,-restore}; do ln -s "xtables-$4-multi" "$root/usr/sbin/$applet"; done
    programs+=("${tools[@]}")
  fi
  # /bin/true brings the loader, which conda-forge's programs need even where ldd calls them static.
  { ldd /bin/true "${programs[@]}" 2>/dev/null || true; } | grep -oP '\s\K/\S+(?= \(0x)' | sort -u | xargs cp --parents -L -t "$root"
  tar -C "$root" -cf "$dir/layer.tar" .
  jq -n --arg layer "sha256:$(sha256sum "$dir/layer.tar" | cut -d' ' -f1)" --arg arch "$(dpkg --print-architecture)" --argjson entry "$3" '{
    os: "linux", architecture: $arch, rootfs: {type: "layers", diff_ids: [$layer]},
    config: {Env: ["PATH=/usr/local/bin:/usr/sbin:/bin"], Entrypoint: $entry, Cmd: (if $entry then null else ["sleep", "2147483647"] end)}}' >"$dir/config.json"
  jq -n --arg tag "$2" '[{Config: "config.json", RepoTags: [$tag], Layers: ["layer.tar"]}]' >"$dir/manifest.json"
  tar -C "$dir" -cf "$IMAGES/$1.tar" manifest.json config.json layer.tar
  rm -rf "$dir"
}

# edgegate_archive PROGRAM ARCHIVE NAME: edgegate's own image, without a debug build's symbols
edgegate_archive() {
  strip -o "$LAB/stripped" "$1"
  "$REPO/docker/build-archive" "$LAB/stripped" "${@:2}" >/dev/null
}

# import HOST NAME...
import() {
  local name
  for name in "${@:2}"; do await 30 on "$1" ctr -n k8s.io images import "$IMAGES/$name.tar"; done
}

# container_runtime HOST [POD_RANGES]: separated by a comma
container_runtime() {
  local dir=$LAB/$1 setting
  private "$1" /etc/kubeedge /var/lib/{kubeedge,kubelet,edged,containerd} /var/log/{pods,containers}
  # A kubelet sets these machine-wide, so it gets stand-ins.
  for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_maxkeys,keys/root_maxbytes}; do
    cat "/proc/sys/$setting" >"$dir/sysctl-${setting##*/}"
    on "$1" mount --bind "$dir/sysctl-${setting##*/}" "/proc/sys/$setting"
  done
  mkdir -p "$dir/cni"
  jq -n --arg ranges "${2:-10.79.0.0/24}" '($ranges / ",") as $ranges | {cniVersion: "0.4.0", name: "lab", plugins: [{type: "ptp",
    ipam: {type: "host-local", ranges: [$ranges[] | [{subnet: .}]], dataDir: "/run/cni",
      routes: [$ranges[] | {dst: (if contains(":") then "::/0" else "0.0.0.0/0" end)}]}}]}' >"$dir/cni/lab.conflist"
  cat >"$dir/containerd.toml" <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab.invalid/busybox:1"
restrict_oom_score_adj = true
registry = { config_path = "$LAB/registries" }
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$dir/cni" }
TOML
  start "$1" containerd containerd --config "$dir/containerd.toml"
  image busybox lab.invalid/busybox:1 null none
  import "$1" busybox
}
