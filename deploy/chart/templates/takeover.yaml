{{- $labels := include "edgegate.labels" (list . "takeover") }}
{{- $settings := include "edgegate.settings" . | fromJson }}
{{- include "edgegate.account" (dict "root" . "name" "edgegate-takeover" "component" "takeover" "rules" (include "edgegate.takeoverRules" .)) }}
{{- /* The chart never names their data, so no upgrade, rollback or apply touches it. */}}
{{- range list "edgegate-takeover" "edgegate-takeover-reports" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
{{- end }}
---
# It tells the relays to take the edges over once a trial has worked, and is ready from then on.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: edgegate-takeover
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  # Two would each move a tunnel.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "edgegate.selector" "takeover" | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      serviceAccountName: edgegate-takeover
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "edgegate.cloudPod" . | nindent 6 }}
      affinity: {{- include "edgegate.onCloudNodes" . | nindent 8 }}
      containers:
        - name: takeover
          {{- include "edgegate.image" . | nindent 10 }}
          args:
            - take-over
            - --namespace={{ .Release.Namespace }}
            - --gateway-service=edgegate
            - --daemon-set=edgegate-host-relay
            - --probe-socket=/tmp/probe
            {{- include "edgegate.cloudcoreArgs" . | nindent 12 }}
            {{- if has ($settings.tunnel.allowSharedIdentity | toString | lower) (list "true" "yes" "y" "on") }}
            - --allow-shared-identity
            {{- end }}
          {{- include "edgegate.readinessProbe" . | nindent 10 }}
          resources: {{ toJson (.Values.takeover | default .Values.approver).resources }}
          {{- include "edgegate.securityContext" list | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
