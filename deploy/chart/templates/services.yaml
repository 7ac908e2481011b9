# Relays find the gateways in this Service's EndpointSlices, and so does Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: edgegate
  namespace: {{ .Release.Namespace }}
  labels: {{- include "edgegate.labels" (list . "gateway") | nindent 4 }}
spec:
  clusterIP: None
  ipFamilyPolicy: PreferDualStack
  publishNotReadyAddresses: true
  selector: {{- include "edgegate.selector" "gateway" | nindent 4 }}
  ports:
    - {name: kubelet, port: {{ include "edgegate.port" (list . "kubelet") }}}
    - {name: admin, port: {{ include "edgegate.port" (list . "admin") }}}
---
# Gateways see in this Service's EndpointSlices which hosts have a relay, and Prometheus finds the relays there.
apiVersion: v1
kind: Service
metadata:
  name: edgegate-host-relay
  namespace: {{ .Release.Namespace }}
  labels: {{- include "edgegate.labels" (list . "relay") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "edgegate.selector" "relay" | nindent 4 }}
  ports:
    - {name: metrics, port: {{ include "edgegate.relayMetricsPort" . }}}
{{- if .Values.service.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: edgegate-tunnel
  namespace: {{ .Release.Namespace }}
  labels: {{- include "edgegate.labels" (list . "tunnel") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "edgegate.selector" "gateway" | nindent 4 }}
  ports:
    - name: tunnel
      port: {{ int .Values.service.port }}
      targetPort: {{ include "edgegate.port" (list . "tunnel") }}
      {{- with .Values.service.nodePort }}
      nodePort: {{ int . }}
      {{- end }}
{{- end }}
