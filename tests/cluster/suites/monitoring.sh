# shellcheck shell=bash
# The alert rules and the dashboard.

MONITORING=$REPO/deploy/monitoring
check "promtool accepts the alert rules" promtool check rules "$MONITORING/alerts.yaml"
check "and they fire when they should" promtool test rules "$REPO/tests/cluster/alerts-test.yaml"
jq '{groups: [{name: "dashboard", rules: [.panels[].targets[] | {record: "panel", expr: (.expr | sub("[$]__rate_interval"; "1m"))}]}]}' \
  "$MONITORING/dashboard.json" >"$LAB/panels.yaml"
check "the dashboard's queries parse" promtool check rules --lint=none "$LAB/panels.yaml"
metric_names() { grep -ohE 'edgegate_[a-z_]+' "$@" | sort -u; }
on cloud curl -fsS http://127.0.0.1:10005/metrics >"$LAB/metrics"
check "both use only metrics that exist" prints '^$' comm -23 <(metric_names "$MONITORING"/*) <(metric_names "$LAB/metrics")
