{{- /* The gateways keep each node's last breaks in these. The chart never names their data, so no upgrade touches it. */}}
{{- range include "edgegate.breakMapNames" . | fromJsonArray }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "edgegate.labels" (list $ "breaks") | nindent 4 }}
{{- end }}
