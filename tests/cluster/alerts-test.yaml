rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: a healthy gateway with no certificate yet raises nothing
    interval: 1m
    input_series:
      - {series: edgegate_ready, values: 1x30}
      - {series: edgegate_kubelet_port, values: 10350x30}
      - {series: edgegate_cloudstream_on, values: 0x30}
      - {series: edgegate_cloudstream_open, values: 0x30}
      - {series: edgegate_tunnels, values: 9x30}
      - {series: edgegate_nodes, values: 10x30}
      - {series: edgegate_certificate_expiry_timestamp_seconds, values: 0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}
  - name: every alert about a running gateway fires
    interval: 1m
    input_series:
      - {series: edgegate_ready, values: 0x30}
      - {series: edgegate_kubelet_port, values: 0x30}
      - {series: edgegate_cloudstream_on, values: 1x30}
      - {series: edgegate_cloudstream_open, values: 1x30}
      - {series: edgegate_tunnels, values: 7x30}
      - {series: edgegate_nodes, values: 10x30}
      - {series: edgegate_certificate_expiry_timestamp_seconds, values: 3600x30}
      - {series: edgegate_certificates_unstored, values: 1x30}
      - {series: edgegate_certificates_waiting, values: 0x30}
      - {series: edgegate_spool_bytes, values: 4000000000x30}
      - {series: edgegate_audit_dropped_total, values: 0+1x30}
      - {series: 'edgegate_tunnel_events_total{event="refused"}', values: 0+1x30}
      - {series: 'edgegate_issuances_total{result="failed"}', values: 0+1x30}
      - {series: 'edgegate_reloads_total{result="failed"}', values: 0+1x30}
      - {series: 'edgegate_node_writes_total{result="failed"}', values: 0+1x30}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 30m, exp_samples: [{labels: "{}", value: 13}]}
  - name: a gateway that is gone raises one alert
    interval: 1m
    input_series:
      - {series: edgegate_ready, values: 1x5 stale}
    promql_expr_test:
      - {expr: 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 15m, exp_samples: [{labels: '{alertname="EdgegateAbsent"}', value: 1}]}
