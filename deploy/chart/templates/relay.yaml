{{- $labels := include "edgegate.labels" (list . "relay") }}
{{- $reach := include "edgegate.reach" . | fromJson }}
{{- include "edgegate.account" (dict "root" . "name" "edgegate-host-relay" "component" "relay" "rules" (include "edgegate.relayRules" .)) }}
{{- with .Values.relay.reachCa }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: edgegate-reach-ca
  namespace: {{ $.Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
data:
  ca.crt: {{ toJson . }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: edgegate-host-relay
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  # The new pod shares the old one's port and takes over its rules, so no connection goes uncaptured.
  updateStrategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "edgegate.selector" "relay" | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      {{- with .Values.relay.reachCa }}
      annotations: {checksum/reach-ca: {{ sha256sum . | quote }}}
      {{- end }}
    spec:
      serviceAccountName: edgegate-host-relay
      # It stops within 5 s after the drain.
      terminationGracePeriodSeconds: {{ add (include "edgegate.drainSeconds" .) 10 }}
      {{- with .Values.relay.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      hostNetwork: true
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with .Values.relay.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.relay.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      affinity: {{- include "edgegate.onCloudNodes" . | nindent 8 }}
      containers:
        - name: relay
          {{- include "edgegate.image" . | nindent 10 }}
          args:
            - relay
            - --hand-over
            - --daemon-set=edgegate-host-relay
            - --drain={{ include "edgegate.drainSeconds" . }}s
            - --steer
            - --node-name=$(NODE_NAME)
            {{- include "edgegate.cloudcoreArgs" . | nindent 12 }}
            - --probe-socket=/tmp/probe
            - --token-file=/run/edgegate/token
            - --host-address=$(HOST_IPS)
            - --backend={{ .Values.relay.backend }}
            - --port={{ int .Values.relay.port }}
            - --gateway-port={{ include "edgegate.port" (list . "kubelet") }}
            - --gateway-tunnel-port={{ include "edgegate.port" (list . "tunnel") }}
            {{- include "edgegate.directoryArgs" . | nindent 12 }}
            {{- if .Values.monitoring.serviceMonitor.enabled }}
            - --metrics-port={{ include "edgegate.relayMetricsPort" . }}
            {{- end }}
            {{- if .Values.relay.capture10250 }}
            - --capture-10250
            {{- end }}
            {{- if $reach.isCaptured }}
            {{- range $reach.nodePorts }}
            - {{ print "--reach-port=" . | quote }}
            {{- end }}
            {{- if $reach.pods }}
            - --reach-pods
            {{- end }}
            {{- range .Values.relay.reachRanges }}
            - {{ print "--reach-range=" . | quote }}
            {{- end }}
            {{- end }}
            {{- if .Values.relay.reachCa }}
            - --reach-ca=/etc/edgegate-reach/ca.crt
            {{- end }}
            {{- range .Values.relay.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # On the host's network these are the host's. status.hostIPs needs Kubernetes 1.29.
            - {name: HOST_IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}
          {{- include "edgegate.readinessProbe" . | nindent 10 }}
          {{- include "edgegate.livenessProbe" . | nindent 10 }}
          resources: {{ toJson .Values.relay.resources }}
          {{- include "edgegate.securityContext" (list "NET_ADMIN" "NET_RAW") | nindent 10 }}
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: tmp, mountPath: /tmp}
            - {name: token, mountPath: /run/edgegate, readOnly: true}
            {{- if .Values.relay.reachCa }}
            - {name: reach-ca, mountPath: /etc/edgegate-reach, readOnly: true}
            {{- end }}
      volumes:
        {{- if .Values.relay.reachCa }}
        - {name: reach-ca, configMap: {name: edgegate-reach-ca}}
        {{- end }}
        - {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
        - {name: tmp, emptyDir: {}}
        - {name: token, projected: {sources: [{serviceAccountToken: {audience: edgegate-relay, path: token}}]}}
