{{- /* The relay is on the host's network, where no policy applies. */}}
{{- $values := .Values.networkPolicy | default dict }}
{{- if $values.enabled }}
{{- $kubelet := include "edgegate.port" (list . "kubelet") | int }}
{{- $tunnel := include "edgegate.port" (list . "tunnel") | int }}
{{- $dialled := dict
  "gateway" (list $values.cloudStreamPorts.tunnel)
  "approver" list
  "takeover" list
  "doctor" (list $values.cloudStreamPorts.kubelet $values.cloudStreamPorts.tunnel $kubelet) }}
{{- $open := list }}
{{- if .Values.service.enabled }}{{ $open = append $open $tunnel }}{{ end }}
{{- if .Values.monitoring.serviceMonitor.enabled }}{{ $open = append $open (include "edgegate.port" (list . "admin")) }}{{ end }}
{{- range $component, $ports := $dialled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: edgegate-{{ $component }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "edgegate.labels" (list $ $component) | nindent 4 }}
spec:
  {{- include "edgegate.policyForEgress" (list $ $component $ports) | nindent 2 }}
  {{- if eq $component "gateway" }}
  ingress:
    # The relays dial the first two. The API server dials the others for people's commands.
    - ports: {{ include "edgegate.policyPorts" (list $kubelet $tunnel (include "edgegate.port" (list $ "admin")) (include "edgegate.port" (list $ "health") | default 10006)) }}
      {{- with $values.hostRanges }}
      from:
        - podSelector:
            matchLabels: {{- include "edgegate.selector" "doctor" | nindent 14 }}
        {{- range . }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      {{- end }}
    {{- with $open }}
    - ports: {{ include "edgegate.policyPorts" . }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
