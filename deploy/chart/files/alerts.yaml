# Replicas are joined with `without (instance, pod)`, so a label that tells clusters apart is kept.
groups:
  - name: edgegate
    rules:
      - alert: EdgegateNotReady
        expr: edgegate_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The gateway cannot serve. Its /readyz says why.
      - alert: EdgegateAbsent
        expr: |
          (group without (instance, pod) (max_over_time(edgegate_ready[1d])) unless group without (instance, pod) (edgegate_ready))
          or on () absent(edgegate_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway reports metrics, so logs and exec probably fail on every edge node. Run `edgegate doctor`.
      - alert: EdgegateHasNoPort
        expr: edgegate_kubelet_port == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: KubeEdge's tunnelport record has no entry for the gateway's host. Restart cloudcore, or use the chart.
      - alert: EdgegateCloudStreamOn
        expr: edgegate_cloudstream_on == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: cloudcore's settings have cloudStream on, so the gateway leaves its ports free. Turn cloudStream off.
      - alert: EdgegateCloudStreamOpen
        expr: edgegate_cloudstream_open > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No relay steers edges away from cloudStream, so it holds their tunnels and serves anonymous callers. Run `edgegate doctor`.
      - alert: EdgegateNoRelayAtApiServer
        expr: min without (instance, pod) (edgegate_api_servers_without_relay) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No ready relay runs beside an API server, so logs and exec through it fail. Run `edgegate doctor`.
      - alert: EdgegateRelayNotReady
        expr: edgegate_relay_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A relay cannot keep its packet rules. Its log says why.
      - alert: EdgegateNoTunnels
        expr: sum without (instance, pod) (edgegate_tunnels) == 0 and max without (instance, pod) (edgegate_nodes_ready) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Edge nodes are Ready, and none has a tunnel. Run `edgegate doctor`.
      - alert: EdgegateNodesWithoutTunnel
        expr: min without (instance, pod) (edgegate_nodes_unreachable) > 0.01 * max without (instance, pod) (edgegate_nodes_ready)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of the Ready edge nodes have no tunnel. Run `edgegate nodes --unreachable`.
      - alert: EdgegateLinksFlapping
        expr: |
          count without (node) (
            sum without (instance, pod) (increase(edgegate_node_tunnel_breaks_total[30m])) >= 5
            and max without (instance, pod) (edgegate_node_ready) == 1
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The tunnels of some Ready nodes have broken five times in half an hour. Run `edgegate nodes -o wide`.
      - alert: EdgegateTunnelsRefused
        expr: increase(edgegate_tunnel_events_total{event="refused"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An edge keeps being refused. `edgegate nodes` says which, and why.
      - alert: EdgegateCertificateExpiring
        expr: (edgegate_certificate_expiry_timestamp_seconds > 0) - time() < 4 * 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A serving certificate expires within four hours and has not been renewed.
      - alert: EdgegateIssuingFails
        expr: increase(edgegate_issuances_total{result="failed"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Serving certificates cannot be issued. The gateway's log says why.
      - alert: EdgegateCertificatesUnstored
        expr: edgegate_certificates_unstored > 0 and edgegate_certificates_waiting == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Signed certificates do not reach the Secrets, so the next gateway will have them signed again. Run `edgegate doctor`.
      - alert: EdgegateReloadFailed
        expr: increase(edgegate_reloads_total{result="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A changed CA, certificate or key did not load, so the previous one stayed in force.
      - alert: EdgegateNodeWritesFail
        expr: increase(edgegate_node_writes_total{result="failed"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The gateway cannot write its port on Nodes, so the API server cannot reach them.
      - alert: EdgegateSpoolFilling
        expr: edgegate_spool_bytes > 3 * 2^30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Slow callers hold three quarters of the default limits.spoolTotal.
      - alert: EdgegateAuditLinesLost
        expr: increase(edgegate_audit_dropped_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Audit lines were lost because their output was too slow or failed.
