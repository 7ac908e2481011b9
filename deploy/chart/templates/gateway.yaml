{{- $settings := include "edgegate.settings" . | fromJson }}
{{- $cloudcore := include "edgegate.cloudcore" . | fromJson }}
{{- $labels := include "edgegate.labels" (list . "gateway") }}
{{- /* New pods must spread over the hosts whatever the old ones do, so they need a label of their own. */}}
{{- $revision := dict "edgegate/revision" (list .Chart.Version (omit .Values "replicas") (include "edgegate.cloudPod" .) | toJson | sha256sum | trunc 16) }}
{{- $copiesCa := eq $settings.tunnel.caFile (include "edgegate.caCopy" .) }}
{{- include "edgegate.account" (dict "root" . "name" "edgegate" "component" "gateway" "rules" (include "edgegate.gatewayRules" .)) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: edgegate-settings
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
data:
  edgegate.yaml: | {{- toYaml $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: edgegate
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.replicas | default $cloudcore.replicas | default 1 | int }}
  # Each new pod loads the cluster's state beside an old one, and takes its ports when it stops.
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "edgegate.selector" "gateway" | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (fromYaml $labels) $revision .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge (dict "checksum/settings" (toJson $settings | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: edgegate
      hostNetwork: {{ .Values.hostNetwork }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "edgegate.cloudPod" . | nindent 6 }}
      affinity:
        {{- include "edgegate.notOnEdges" . | nindent 8 }}
        {{- if .Values.hostNetwork }}
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{ .Values.cloudcoreLabels | default (dig "selector" "matchLabels" (dict "kubeedge" "cloudcore") $cloudcore) | toJson }}
        {{- end }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{ toJson $revision }}
      {{- if not .Values.state.existingClaim }}
      initContainers:
        - name: own-state-folder
          {{- include "edgegate.image" . | nindent 10 }}
          args: [install, own-state-folder, /var/lib/edgegate, "65532"]
          resources: {{ toJson .Values.resources }}
          {{- include "edgegate.securityContext" (list "CHOWN" "FOWNER") | nindent 10 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/edgegate}
      {{- end }}
      containers:
        # It declares no ports. On the host's network, that would keep cloudcore's pod off this node.
        - name: edgegate
          {{- include "edgegate.image" . | nindent 10 }}
          args: [serve, --config=/etc/edgegate/edgegate.yaml, --probe-socket=/tmp/probe]
          {{- include "edgegate.readinessProbe" . | nindent 10 }}
          {{- include "edgegate.livenessProbe" . | nindent 10 }}
          resources: {{ toJson .Values.resources }}
          {{- include "edgegate.securityContext" list | nindent 10 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/edgegate, readOnly: true}
            - {name: state, mountPath: /var/lib/edgegate}
            - {name: tmp, mountPath: /tmp}
            {{- if $copiesCa }}
            - {name: kubeedge-ca, mountPath: {{ dir $settings.tunnel.caFile }}, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: edgegate-settings}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.state.existingClaim }}
        - {name: state, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- else }}
        - {name: state, hostPath: {path: {{ quote .Values.state.hostPath }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- if $copiesCa }}
        - {name: kubeedge-ca, configMap: {name: edgegate-kubeedge-ca}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: edgegate
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: {{ toJson .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "edgegate.selector" "gateway" | nindent 6 }}
{{- end }}
