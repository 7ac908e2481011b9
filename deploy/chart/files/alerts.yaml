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
        expr: absent(edgegate_ready)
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
      - alert: EdgegateNodesWithoutTunnel
        expr: sum(edgegate_tunnels) < 0.8 * max(edgegate_nodes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the edge nodes have no tunnel. Run `edgegate nodes`.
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
