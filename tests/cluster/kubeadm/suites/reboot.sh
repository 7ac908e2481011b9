# shellcheck shell=bash
# A reboot of cloudcore's host, which loses the rules: how long cloudStream can be reached before they are back.

reboot_cloud() {
  remove_host cloud
  cloud_host cloud 3
  route_pods cloud 2
  kubelet_when_ready cloud
}

# Asks all the while from outside the cluster, and prints the time of each answer.
watch_cloud_stream() {
  while :; do
    echo "$(now_ms) $(who_answers 10.77.0.3:10004 ip netns exec egt-net)"
    sleep 0.05
  done
}
open_for() { awk '$2 == "cloudStream" { first = first ? first : $1; last = $1 } END { print last - first }' "$LAB/answers"; }

check "cloudStream can be seen" await 30 prints cloudStream who_answers 10.77.0.3:10004 ip netns exec egt-net
check "the chart installs" chart install
await 60 reachable
watch_cloud_stream >"$LAB/answers" &
watcher=$!
reboot_cloud
check "after a reboot, logs come back by themselves" within 180 reachable
check "and so does cloudcore" has_control_link
kill "$watcher"
check "cloudStream was open for at most 30 s" at_most 30000 ms "$(open_for)"
check "and is closed again" prints gateway who_answers 10.77.0.3:10004 ip netns exec egt-net
quietly uninstall
