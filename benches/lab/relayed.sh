# shellcheck shell=bash
# The chart's way in, with plain processes: the gateway has an address of its own, and a relay on cloudcore's host
# takes the tunnels.

# shellcheck source=tests/cluster/lib/steering.sh
source "$REPO/tests/cluster/lib/steering.sh"

# start_relayed [TUNNEL_SETTINGS]
start_relayed() {
  steered_gateway gateway "$@"
  steer --drain 1s
  relay --gateway-service edgegate --drain 1s
}

stop_relayed() {
  stop cp relay
  stop cloud relay KILL
  stop gateway gateway KILL
  on cloud edgegate remove-rules >/dev/null
}

relayed_cpu_ms() { echo $(($(cpu_ms gateway gateway) + $(cpu_ms cloud relay) + $(cpu_ms cp relay))); }
