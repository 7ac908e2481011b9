# shellcheck shell=bash
# Hosts: each has its own network, mount, hostname and process namespaces, on a bridge with no way out.

# init_of HOST: its first process. Refuses a stale pid, which could name a process outside the lab.
init_of() {
  local pid
  pid=$(cat "$LAB/$1/pid" 2>/dev/null) || return 1
  [[ /proc/$pid/ns/net -ef /run/netns/egt-$1 && ! /proc/$pid/ns/pid -ef /proc/$$/ns/pid ]] && echo "$pid"
}

# on HOST COMMAND...
on() {
  local pid
  pid=$(init_of "$1") || { echo "host $1 is not running" >&2; return 1; }
  nsenter -t "$pid" -n -m -u -p --wd="$PWD" -- "${@:2}"
}

# start HOST NAME COMMAND...: a service, logged to $LAB/HOST/NAME.log. Its earlier runs are in NAME.earlier.
start() {
  rm -f "$LAB/$1/$2.pid"
  touch "$LAB/$1/$2.log"
  cat "$LAB/$1/$2.log" >>"$LAB/$1/$2.earlier"
  : >"$LAB/$1/$2.log"
  # shellcheck disable=SC2016 # for the inner shell
  on "$1" setsid -f sh -c 'echo $$ >"$0"; exec "$@"' "$LAB/$1/$2.pid" "${@:3}" </dev/null >>"$LAB/$1/$2.log" 2>&1
  await 10 test -s "$LAB/$1/$2.pid"
}

# signal HOST NAME SIGNAL
signal() { [[ -f $LAB/$1/$2.pid ]] && on "$1" sh -c "kill -$3 $(cat "$LAB/$1/$2.pid")" 2>/dev/null; }
running() { signal "$1" "$2" 0; }

# stop HOST NAME [SIGNAL]
stop() {
  signal "$1" "$2" "${3:-TERM}" || return 0
  await 40 not running "$1" "$2"
  rm "$LAB/$1/$2.pid"
}

# abort HOST NAME: kills a service with all of its children
abort() { ! running "$1" "$2" || on "$1" sh -c "kill -KILL -$(cat "$LAB/$1/$2.pid")"; }

# Prints HOST/NAME and the process id of each service that runs.
services() {
  local file name
  for file in "$LAB"/*/*.pid; do
    name=${file#"$LAB/"} name=${name%.pid}
    [[ ! -e $(proc "${name%/*}" "${name#*/}" stat) ]] || echo "$name $(<"$file")"
  done
}

# proc HOST NAME FILE: that service's file under /proc
proc() { echo "/proc/$(init_of "$1")/root/proc/$(cat "$LAB/$1/$2.pid")/$3"; }
memory_kib() { awk -v field="${3:-VmRSS}:" '$1 == field { print $2 }' "$(proc "$1" "$2" status)"; }
cpu_ms() { awk -v hertz="$(getconf CLK_TCK)" '{ print int(($14 + $15) * 1000 / hertz) }' "$(proc "$1" "$2" stat)"; }
descriptors() { find "$(proc "$1" "$2" fd)" -mindepth 1 | wc -l; }

not() { ! "$@"; }

# quietly COMMAND...: shows its output only if it fails
quietly() {
  local output
  output=$("$@" 2>&1) || { echo "$1 failed: $output" >&2; return 1; }
}

now_ms() { echo $((${EPOCHREALTIME/[.,]/} / 1000)); }

# await SECONDS COMMAND...: until it succeeds
await() {
  local deadline=$(($(now_ms) + $1 * 1000)) output
  until output=$("${@:2}" 2>&1); do
    (($(now_ms) < deadline)) || { echo "still failing after $1 s: ${*:2}: $output" >&2; return 1; }
    sleep 0.1
  done
}

network() {
  ip netns add egt-net
  ip -n egt-net link add br0 type bridge
  ip -n egt-net addr add 10.77.0.1/24 dev br0
  ip -n egt-net addr add fd77::1/64 dev br0 nodad
  ip -n egt-net link set br0 up
}

# host NAME N: with the addresses 10.77.0.N and fd77::N
host() {
  local name=$1 ns=egt-$1
  mkdir -p "$LAB/$name"
  ip netns add "$ns"
  # A host that is made again keeps its hardware address, which the others may still have cached.
  ip -n egt-net link add name "$name" type veth peer name eth0 address "$(printf '02:00:00:00:00:%02x' "$2")" netns "$ns"
  ip -n egt-net link set dev "$name" master br0 up
  ip -n "$ns" addr add "10.77.0.$2/24" dev eth0
  ip -n "$ns" addr add "fd77::$2/64" dev eth0 nodad
  ip -n "$ns" link set eth0 up
  ip -n "$ns" link set lo up
  ip -n "$ns" route add default via 10.77.0.1
  ip -n "$ns" route add default via fd77::1
  setsid -f nsenter --net="/run/netns/$ns" unshare -m -u -p -f --mount-proc --kill-child \
    bash -c "hostname $name; while :; do sleep 3600 & wait; done" </dev/null >/dev/null 2>&1
  await 10 find_init "$name"
  printf '127.0.0.1 localhost\n10.77.0.%s %s\n' "$2" "$name" >"$LAB/$name/hosts"
  : >"$LAB/$name/resolv.conf"
  on "$name" sh -ec "mount -t tmpfs tmpfs /run; mount --make-rshared /
    mount --bind '$LAB/$name/hosts' /etc/hosts; mount --bind '$LAB/$name/resolv.conf' /etc/resolv.conf"
}

find_init() {
  local pid
  for pid in $(ip netns pids "egt-$1"); do
    if grep -qE '^NSpid:.*\s1$' "/proc/$pid/status"; then echo "$pid" >"$LAB/$1/pid"; return; fi
  done
  return 1
}

address_of() { awk 'END { print $1 }' "$LAB/$1/hosts"; }
ipv6_of() { address_of "$1" | sed 's/^10.77.0./fd77::/'; }

# private HOST DIR...: each DIR becomes that host's own
private() {
  local dir
  for dir in "${@:2}"; do
    mkdir -p "$dir" "$LAB/$1/root$dir"
    on "$1" mount --bind "$LAB/$1/root$dir" "$dir"
  done
}

# Ends only the host's first process; the kernel then ends the rest.
remove_host() {
  local pid
  if pid=$(init_of "$1"); then
    kill -KILL "$pid"
    await 30 test ! -e "/proc/$pid/ns/net"
  fi
  ip -n egt-net link del dev "$1" 2>/dev/null || true
  ip netns del "egt-$1"
}

down() {
  local name
  for name in $(ip netns list | sed -n 's/^egt-\([a-z0-9-]*\).*/\1/p'); do remove_host "$name"; done
  rm -rf --one-file-system "$LAB"
}
