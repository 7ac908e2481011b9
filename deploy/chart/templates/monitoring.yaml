{{- $labels := include "edgegate.labels" (list . "monitoring") | fromYaml }}
{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: edgegate
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge dict .labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "edgegate.selector" "gateway" | nindent 6 }}
  endpoints:
    {{- $monitor := . }}
    {{- range .nodeMetrics | default false | ternary (list "/metrics" "/metrics/nodes") (list "/metrics") }}
    - port: admin
      path: {{ . }}
      scheme: https
      interval: {{ quote $monitor.interval }}
      bearerTokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
      tlsConfig: {{ toJson $monitor.tlsConfig }}
      {{- if ne . "/metrics" }}
      # Otherwise both pages would write the same series `up`.
      relabelings: [{action: replace, sourceLabels: [__metrics_path__], targetLabel: metrics_path}]
      {{- end }}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: edgegate-host-relay
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge dict .labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "edgegate.selector" "relay" | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ quote .interval }}}
{{- end }}
{{- end }}
{{- if .Values.monitoring.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: edgegate
  namespace: {{ .Release.Namespace }}
  labels: {{- merge dict .Values.monitoring.rules.labels $labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: edgegate-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- merge dict .Values.monitoring.dashboard.labels $labels | toYaml | nindent 4 }}
data:
  edgegate.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
