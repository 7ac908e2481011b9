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
{{- $isBalanced := eq .Values.service.type "LoadBalancer" }}
{{- if and $isBalanced (regexMatch "k3s|rke2" .Capabilities.KubeVersion.Version) (has (int .Values.service.port) (untilStep 10000 10005 1)) }}
{{- fail (printf "k3s and RKE2 can serve a LoadBalancer Service by taking its port on every node, and cloudcore needs port %d there. Set service.port to another port, such as 10014, or service.type to NodePort. Edges that dial cloudcore's own address need no Service." (int .Values.service.port)) }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: edgegate-tunnel
  namespace: {{ .Release.Namespace }}
  labels: {{- include "edgegate.labels" (list . "tunnel") | nindent 4 }}
  {{- /* Without this, k3s gives the pods of its load balancer a priority at which they preempt cloudcore. */}}
  {{- with merge dict .Values.service.annotations ($isBalanced | ternary (dict "svccontroller.k3s.cattle.io/priorityclassname" "") dict) }}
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
