"""The alert rules and the dashboard."""

import re

from harness import prints, sh


def test_the_alerts_fire_when_they_should():
    sh(
        "promtool check rules $REPO/deploy/monitoring/alerts.yaml; promtool test rules $REPO/tests/cluster/alerts-test.yaml"
    )


def test_the_dashboards_queries_parse():
    sh("""jq '{groups: [{name: "dashboard", rules: [.panels[].targets[] | {record: "panel", expr: (.expr | gsub("[$]__(rate_interval|range)"; "1m"))}]}]}' \
      $REPO/deploy/monitoring/dashboard.json >$LAB/panels.yaml; promtool check rules --lint=none $LAB/panels.yaml""")


def test_both_use_only_metrics_that_exist():
    def names(script):
        return set(re.findall("edgegate_[a-z_]+", sh(script)))

    used = names("cat $REPO/deploy/monitoring/*")
    sh("relay --metrics-port 10008; await 30 reachable")
    pages = "on cloud curl -fsS http://127.0.0.1:10005/metrics{,/nodes} http://10.77.0.2:10008/metrics"
    assert used and used <= names(pages)
    prints(r"relay_ready 1\n.*relay_gateways 1\n", pages)
