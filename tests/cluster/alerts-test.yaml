rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: a healthy gateway with no certificate yet raises nothing
    interval: 1m
    input_series:
      - {series: edgegate_ready, values: 1x30}
      - {series: edgegate_kubelet_port, values: 10350x30}
      - {series: edgegate_cloudstream_on, values: 0x30}
      - {series: edgegate_cloudstream_open, values: 0x30}
      - {series: edgegate_tunnels, values: 10x30}
      - {series: edgegate_nodes_ready, values: 10x30}
      - {series: edgegate_nodes_unreachable, values: 0x30}
      - {series: edgegate_api_servers_without_relay, values: 0x30}
      - {series: edgegate_relay_ready, values: 1x30}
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
      - {series: edgegate_tunnels, values: 0x30}
      - {series: edgegate_nodes_ready, values: 10x30}
      - {series: edgegate_nodes_unreachable, values: 10x30}
      - {series: edgegate_api_servers_without_relay, values: 1x30}
      - {series: edgegate_relay_ready, values: 0x30}
      - {series: 'edgegate_node_tunnel_breaks_total{node="a"}', values: 0+1x30}
      - {series: 'edgegate_node_ready{node="a"}', values: 1x30}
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
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 30m, exp_samples: [{labels: "{}", value: 17}]}
  - name: a gateway that is gone raises one alert
    interval: 1m
    input_series:
      - {series: edgegate_ready, values: 1x5 stale}
    promql_expr_test:
      - {expr: 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 15m, exp_samples: [{labels: '{alertname="EdgegateAbsent"}', value: 1}]}
  - name: no relay on the control plane, while every tunnel is up
    interval: 1m
    input_series:
      - {series: 'edgegate_ready{pod="a"}', values: 1x30}
      - {series: 'edgegate_api_servers_without_relay{pod="a"}', values: 0x10 1x20}
    promql_expr_test:
      - expr: &firing 'count by (alertname, cluster) (ALERTS{alertstate="firing"})'
        eval_time: 20m
        exp_samples: [{labels: '{alertname="EdgegateNoRelayAtApiServer"}', value: 1}]
  - name: 59 of 300 sites are dark and another flaps between two replicas
    interval: 1m
    input_series:
      - {series: 'edgegate_ready{pod="a"}', values: 1x60}
      - {series: 'edgegate_tunnels{pod="a"}', values: 241x60}
      - {series: 'edgegate_tunnels{pod="b"}', values: 0x60}
      - {series: 'edgegate_nodes_ready{pod="a"}', values: 300x60}
      - {series: 'edgegate_nodes_ready{pod="b"}', values: 300x60}
      - {series: 'edgegate_nodes_unreachable{pod="a"}', values: 59x60}
      - {series: 'edgegate_nodes_unreachable{pod="b"}', values: 59x60}
      - {series: 'edgegate_node_ready{pod="a", node="x"}', values: 1x60}
      - {series: 'edgegate_node_tunnel_breaks_total{pod="a", node="x"}', values: 0+0.1x60}
      - {series: 'edgegate_node_tunnel_breaks_total{pod="b", node="x"}', values: 0+0.1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="EdgegateNodesWithoutTunnel"}', value: 1}
          - {labels: '{alertname="EdgegateLinksFlapping"}', value: 1}
  - name: one cluster has no tunnel, one has no gateway, and a healthy one hides neither
    interval: 1m
    input_series:
      - {series: 'edgegate_ready{cluster="healthy", pod="old"}', values: 1x5 stale}
      - {series: 'edgegate_ready{cluster="healthy", pod="new"}', values: _x5 1x25}
      - {series: 'edgegate_tunnels{cluster="healthy", pod="new"}', values: 300x30}
      - {series: 'edgegate_nodes_ready{cluster="healthy", pod="new"}', values: 300x30}
      - {series: 'edgegate_ready{cluster="dark", pod="a"}', values: 1x30}
      - {series: 'edgegate_tunnels{cluster="dark", pod="a"}', values: 0x30}
      - {series: 'edgegate_nodes_ready{cluster="dark", pod="a"}', values: 20x30}
      - {series: 'edgegate_ready{cluster="gone", pod="a"}', values: 1x5 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="EdgegateNoTunnels", cluster="dark"}', value: 1}
          - {labels: '{alertname="EdgegateAbsent", cluster="gone"}', value: 1}
  - name: nodes that are not Ready raise nothing
    interval: 1m
    input_series:
      - {series: edgegate_ready, values: 1x60}
      - {series: edgegate_nodes, values: 300x60}
      - {series: edgegate_tunnels, values: 0x60}
      - {series: edgegate_nodes_ready, values: 0x60}
      - {series: edgegate_nodes_unreachable, values: 0x60}
      - {series: 'edgegate_node_ready{node="x"}', values: 0x60}
      - {series: 'edgegate_node_tunnel_breaks_total{node="x"}', values: 0+1x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 50m, exp_samples: []}
