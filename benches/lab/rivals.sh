# shellcheck shell=bash
# Lets edgegate and cloudcore's own cloudStream take turns on real edgecore.

: "${KUBEEDGE_BIN:?set it to a folder with cloudcore, edgecore and iptablesmanager}"
# shellcheck source=benches/lab/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
ROUNDS=${ROUNDS:-3}

# Without a tunnel, cloudcore answers with an empty log and no error.
answers() { [[ -n $(PATIENCE=2 k logs web --limit-bytes 5) ]]; }
# cloudStream can crash edgecore, which is then restarted and counted.
ready() {
  until await 15 answers 2>/dev/null && running edge-a edge; do
    running edge-a edge || sample "$1.crashes" 1
    start_edge edge-a
  done
}
serve_with() {
  stop cloud gateway
  if [[ $1 == gateway ]]; then cloudcore cloud false && gateway cloud "$(ca_issuer)" "${@:2}"; else cloudcore cloud true; fi
  ready "$1"
}

heading() { printf '%-38s %24s %24s %7s\n' 'Median (lowest to highest)' edgegate cloudcore ratio; }
# row TITLE SAMPLES
row() { printf '%-38s %24s %24s %7s\n' "$1" "$(spread "gateway.$2")" "$(spread "cloudcore.$2")" "$(ratio "$(median "gateway.$2")" "$(median "cloudcore.$2")")"; }
