# shellcheck shell=bash
# Faults at full size. It takes about half an hour.
#   ROWS="upload silence"   only those rows
#   SLOW_LINK_MB="6 200"    the sizes for the row `tail`
#   STOCK=true              the same rows against cloudcore's own cloudStream, where many fail

SERVER=gateway
[[ ${STOCK:-} != true ]] || { : "${KUBEEDGE_BIN:?STOCK needs real cloudcore}"; SERVER=cloudcore; }

restart_server() { if [[ $SERVER == gateway ]]; then gateway cloud; else cloudcore cloud true; fi; }
exec_works() { PATIENCE=${1:-1} prints '^alive$' k exec web -- echo alive; }
edge_is_up() { running edge-a edge || { never_panicked edge-a edge; return 1; }; }

# A row starts from a working node, whatever the last one did to it.
fresh() {
  await 10 reachable 2>/dev/null || { start_edge edge-a && await 90 reachable; }
}

# in_background NAME SCRIPT: on the API server's host; `finished NAME` then gives what it printed
in_background() { abort "$1"; start cp "$1" bash -c "set -o pipefail; $2; echo \" status \$?\""; }
finished() { await "${2:-120}" not running cp "$1" && cat "$LAB/cp/$1.log"; }
abort() { ! running cp "$1" || on cp sh -c "kill -KILL -$(cat "$LAB/cp/$1.pid")"; }

# lines_for MB: `seq` of this prints a little more than that, and `sum_of` is its checksum
lines_for() { echo $((100000 + $1 * 130000)); }
sum_of() { seq "$(lines_for "$1")" | sha256sum | cut -c1-64; }

slow_reader() {
  local before grown status=0
  before=$(memory_kib cloud "$SERVER")
  in_background reader "kubectl exec web -- seq $(lines_for 100) | { sleep 60; sha256sum; }"
  sleep 30
  within 1 exec_works || status=1
  sleep 25
  grown=$(($(memory_kib cloud "$SERVER") - before))
  prints "$(sum_of 100).*status 0" finished reader && at_most 16384 "KiB more memory" "$grown" && return $status
}

unread_stdin() {
  local status=0
  in_background writer "head -c 200MB /dev/zero | kubectl exec -i web -- sleep 600"
  sleep 10
  within 2 exec_works 2 || status=1
  abort writer
  sleep 10
  within 2 exec_works 2 || status=1
  PATIENCE=2 k exec web -- killall sleep
  return $status
}

# Keep the count small: every socket on the machine shares the kernel's TCP memory.
stdin_memory() {
  unread_kib() { on cloud ss -Htn sport = :10003 | awk '{ unread += $2 } END { print int(unread / 1024) }'; }
  on cp bash -c 'for _ in {1..8}; do timeout 14 kubectl exec -i web -- sleep 16 </dev/zero & done; wait' &>/dev/null &
  sleep 8
  at_most $((8 * 288)) "KiB unread in the kernel" "$(unread_kib)" || return
  wait $!
  left_over() { echo "$(unread_kib) $(metric streams) $(metric spool_bytes)"; }
  within 30 prints '^0 0 0$' left_over
}

beside_download() {
  local began took=() status=0
  # A send buffer never shrinks, so the link must be slow from the start.
  on edge-a tc qdisc add dev eth0 root tbf rate 1mbit burst 32kb latency 400ms
  start_edge edge-a
  await 90 reachable
  in_background download "kubectl exec web -- cat /dev/zero >/dev/null"
  sleep 15
  for _ in 1 2 3; do
    began=$(now_ms)
    exec_works 60 || status=1
    took+=($(($(now_ms) - began)))
  done
  note "${took[*]} ms, behind $(on edge-a ss -Htn dport = :10004 | awk '{ print int($3 / 1024) }') KiB queued on the edge"
  abort download
  on edge-a tc qdisc del dev eth0 root
  [[ $SERVER == cloudcore ]] || await 30 prints '^0$' metric streams || status=1
  return $status
}

# The account is allowed once, which the gateway caches, and then loses its right.
revoked_right() {
  only_edge_a get
  in_background revoked "curl -sSN --cacert $PKI/server-ca.crt -H 'Authorization: Bearer $(cat "$LAB/neighbour.token")' \
    'https://192.168.1.100:10351/containerLogs/default/web/main?follow=true'"
  logged cp revoked hello && k delete clusterrolebinding neighbour || return
  within 300 not running cp revoked && prints 'cut short: .*may no longer get nodes/proxy' finished revoked
}

gibibyte_copy() {
  [[ -f $LAB/gibibyte ]] || head -c 1G /dev/urandom >"$LAB/gibibyte"
  PATIENCE=300 k cp "$LAB/gibibyte" web:/tmp/gibibyte && PATIENCE=300 k cp web:/tmp/gibibyte "$LAB/returned" &&
    cmp "$LAB/gibibyte" "$LAB/returned"
  local status=$?
  rm -f "$LAB/returned"
  k exec web -- rm -f /tmp/gibibyte
  edge_is_up && return $status
}

# containerd itself hangs on many of these, which then end with the status of `timeout`, 124.
ends_while_stdin_flows() {
  on cp bash -c "seq 250 | xargs -P 6 -I{} sh -c 'timeout 2 kubectl exec -i web -- head -c 1000 </dev/zero >/dev/null 2>&1; echo \$?'" |
    sort | uniq -c | while read -r count status; do note "$count with status $status"; done
  edge_is_up && exec_works 5
}

slow_link() {
  local size status=0
  on edge-a tc qdisc add dev eth0 root tbf rate 10mbit burst 32kb latency 200ms
  for size in ${SLOW_LINK_MB:-6 9 12 17}; do
    if PATIENCE=$((size * 2 + 15)) k exec web -- seq "$(lines_for "$size")" | sha256sum | grep -q "$(sum_of "$size")"; then
      note "$size MB whole"
    else
      note "$size MB cut"
      status=1
    fi
  done
  on edge-a tc qdisc del dev eth0 root
  return $status
}

tunnel_drop() {
  in_background dropped "kubectl exec web -- seq 999999999 | wc -c"
  sleep 2
  signal edge-a edge KILL
  prints 'status [1-9]' finished dropped 20
}

# with_idle_timeout DURATION: restarts the edge's runtime with that stream_idle_timeout
with_idle_timeout() {
  sed -i "/^stream_idle_timeout/d; /^restrict_oom_score_adj/a stream_idle_timeout = \"$1\"" "$LAB/edge-a/containerd.toml"
  stop edge-a containerd
  start edge-a containerd containerd --config "$LAB/edge-a/containerd.toml"
  await 60 exec_works
}

quiet_command() {
  with_idle_timeout 60s && PATIENCE=115 prints '^alive$' k exec web -- sh -c 'sleep 100; echo alive'
}

# Each of these ends a command with no status.
ended_by_the_runtime() {
  with_idle_timeout 5s && fails_with 'was cut' k exec web -- sleep 15 && with_idle_timeout 4h || return
  local how
  for how in TERM KILL; do
    in_background orphan "kubectl exec web -- sleep 100"
    await 10 prints '^1$' metric streams
    sleep 1
    stop edge-a containerd $how
    with_idle_timeout 4h && prints 'status [1-9]' finished orphan 20 || return
  done
}

silent_link() {
  local status=0
  in_background silenced "kubectl exec web -- sleep 100"
  sleep 2
  on edge-a iptables -A OUTPUT -j DROP
  within 30 not running cp silenced && prints 'status [1-9]' finished silenced || status=1
  on edge-a iptables -F OUTPUT
  abort silenced
  within 60 exec_works 2 && return $status
}

# The callers' host drops off the network, so no close or reset ever arrives.
vanished_callers() {
  local idle status=0 query='output=1&command=sleep&command=100'
  [[ $SERVER == cloudcore ]] || { gateway cloud 'limits: {callerSilence: 20s}' && await 30 exec_works; }
  sleep 11
  idle=$(descriptors cloud "$SERVER")
  host ghost 30
  local curl="curl -sk --cert $PKI/kubelet-client.crt --key $PKI/kubelet-client.key --connect-to ::10.77.0.3:10003"
  local upgrade="-H 'Connection: Upgrade' -H 'Upgrade: websocket' -H 'Sec-WebSocket-Version: 13' -H 'Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ=='"
  start ghost callers bash -c "for _ in {1..10}; do $curl 'https://edge-a/containerLogs/default/web/main?follow=true' &
      $curl $upgrade -H 'Origin: x' 'https://edge-a/exec/default/web/main?$query' & done >/dev/null
    $curl $upgrade -H 'Origin: x' 'https://edge-a/exec/default/web/main?output=1&command=seq&command=9999999' | sleep 100"
  sleep 5
  note "$idle descriptors idle, $(descriptors cloud "$SERVER") in use"
  ip -n egt-ghost link set eth0 down
  is_idle() { (($(descriptors cloud "$SERVER") <= idle)); }
  within 60 is_idle || status=1
  remove_host ghost
  local cpu
  cpu=$(cpu_ms cloud "$SERVER")
  sleep 5
  at_most 50 "ms of CPU in the next 5 s" $(($(cpu_ms cloud "$SERVER") - cpu)) && return $status
}

# Only the gateway loses the API server, so that callers can still try.
api_server_away() {
  local status=0
  in_background patient "{ echo before; sleep 315; echo after; } | kubectl exec -i web -- cat"
  k logs web >/dev/null
  sleep 2
  on cloud iptables -A OUTPUT -p tcp --dport 6443 -j REJECT --reject-with tcp-reset
  sleep 30
  reachable || { echo "a cached decision was not used"; status=1; }
  sleep 275
  ! reachable || { echo "allowed past the cached time"; status=1; }
  on cloud iptables -F OUTPUT
  prints 'before.after. status 0' finished patient && ! grep 'tunnel lost' "$LAB/cloud/$SERVER.log" && await 20 exec_works && return $status
}

signals() {
  local status=0
  in_background draining "{ sleep 5; echo done; } | kubectl exec -i web -- cat"
  sleep 1
  stop cloud "$SERVER"
  prints 'done. status 0' finished draining || status=1
  restart_server && await 30 exec_works
  stop cloud "$SERVER" KILL
  restart_server && within 10 exec_works && return $status
}

full_disk() {
  [[ $SERVER == gateway ]] || { note "it has no spool"; return; }
  mkdir -p "$LAB/small"
  on cloud mount -t tmpfs -o size=4m tmpfs "$LAB/small"
  gateway cloud "spoolDir: $LAB/small"
  await 30 exec_works
  in_background spooled "kubectl exec web -- seq $(lines_for 100) | { sleep 15; wc -c; }"
  sleep 10
  exec_works && prints 'could not spool.*No space left.*status 1' finished spooled
  local status=$?
  gateway cloud
  on cloud umount "$LAB/small"
  return $status
}

row() {
  [[ " ${ROWS:-$1} " == *" $1 "* ]] || return 0
  local each
  for each in ${3:-websocket spdy}; do
    fresh
    "${CHECK:-check}" "$each: $2" protocol "$each" "$4"
    edge_is_up || true
    running edge-a edge || start_edge edge-a
  done
}

stop cloud gateway
[[ $SERVER == gateway ]] || restart_server
[[ $SERVER == cloudcore ]] || { cloudcore cloud false; gateway cloud; }
row reader "a reader of 100 MB stops for a minute" "" slow_reader
row stdin "200 MB of stdin that is never read" "" unread_stdin
row memory "eight execs whose stdin is never read" "" stdin_memory
row crowded "exec beside a download at 1 Mbit/s" websocket beside_download
row revoked "a right is revoked under an open stream" websocket revoked_right
CHECK=check_real row upload "1 GiB through kubectl cp, each way" "" gibibyte_copy
row ending "250 execs end while stdin flows" "" ends_while_stdin_flows
row tail "output on a link of 10 Mbit/s" "" slow_link
row drop "the tunnel drops in mid-stream" "" tunnel_drop
CHECK=check_real row quiet "a command is quiet for longer than the runtime's idle timeout" "" quiet_command
CHECK=check_real row runtime "the runtime times a command out, stops or is killed" "" ended_by_the_runtime
row silence "the link goes silent" "" silent_link
row vanish "callers vanish without closing" websocket vanished_callers
row signals "SIGTERM drains; SIGKILL and restart" "" signals
row disk "the spool's disk fills" "" full_disk
row away "the API server is away for five minutes" websocket api_server_away
[[ $SERVER == gateway ]] || { cloudcore cloud false; gateway cloud; }
fresh
