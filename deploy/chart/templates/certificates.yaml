{{- /* The gateways fill these. The chart never names their data, so no upgrade, rollback or apply touches it. */}}
{{- range include "edgegate.secretNames" . | fromJsonArray }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "edgegate.labels" (list $ "certificates") | nindent 4 }}
type: Opaque
{{- end }}
