{{- $settings := include "edgegate.settings" . | fromJson }}
{{- $labels := include "edgegate.labels" (list . "gateway") }}
{{- /* New pods must spread over the hosts whatever the old ones do, so they need a label of their own. */}}
{{- $revision := dict "edgegate/revision" (list .Chart.Version $settings (omit .Values "replicas" "relay" "approver" "takeover" "networkPolicy" "doctor" "roles" "monitoring" "service" "podDisruptionBudget" "settings") | toJson | sha256sum | trunc 16) }}
{{- $mountsCa := eq $settings.tunnel.caFile (include "edgegate.kubeedgeCa" .) }}
{{- include "edgegate.account" (dict "root" . "name" "edgegate" "component" "gateway" "rules" (include "edgegate.gatewayRules" .)) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: edgegate
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.replicas | default 1 | int }}
  # An old pod stops only when a new one is ready for its tunnels.
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "edgegate.selector" "gateway" | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (fromYaml $labels) $revision .Values.podLabels | toYaml | nindent 8 }}
      # Each pod carries its own settings, so a mistake in new ones cannot reach the pods that still work.
      annotations: {{- merge (dict "edgegate/settings" (toYaml $settings)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: edgegate
      terminationGracePeriodSeconds: {{ add (include "edgegate.drainSeconds" .) 5 }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "edgegate.cloudPod" . | nindent 6 }}
      affinity:
        {{- include "edgegate.onCloudNodes" . | nindent 8 }}
        # On cloudcore's host, a tunnel crosses no further network.
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                namespaces: [{{ include "edgegate.cloudcoreNamespace" . | quote }}]
                labelSelector:
                  matchLabels: {{ include "edgegate.cloudcoreLabels" . }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{ toJson $revision }}
      containers:
        - name: edgegate
          {{- include "edgegate.image" . | nindent 10 }}
          args: [serve, --config=/etc/edgegate/edgegate.yaml, --probe-socket=/tmp/probe]
          {{- include "edgegate.readinessProbe" . | nindent 10 }}
          {{- include "edgegate.livenessProbe" . | nindent 10 }}
          resources: {{ toJson .Values.resources }}
          {{- include "edgegate.securityContext" list | nindent 10 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/edgegate, readOnly: true}
            {{- if .Values.state.existingClaim }}
            - {name: state, mountPath: /var/lib/edgegate}
            {{- end }}
            - {name: tmp, mountPath: /tmp}
            {{- if $mountsCa }}
            - {name: kubeedge-ca, mountPath: {{ dir $settings.tunnel.caFile }}, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: settings
          downwardAPI:
            items: [{path: edgegate.yaml, fieldRef: {apiVersion: v1, fieldPath: "metadata.annotations['edgegate/settings']"}}]
        - {name: tmp, emptyDir: {}}
        {{- if .Values.state.existingClaim }}
        - {name: state, persistentVolumeClaim: {claimName: {{ quote .Values.state.existingClaim }}}}
        {{- end }}
        {{- if $mountsCa }}
        # Only the certificate. The Secret also holds the CA's key.
        - {name: kubeedge-ca, secret: {secretName: casecret, items: [{key: cadata, path: {{ base $settings.tunnel.caFile }}}]}}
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
