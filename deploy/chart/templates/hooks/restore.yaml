{{- $labels := include "edgegate.labels" (list . "cleanup") }}
# Removes the serving keys from each cloud node, and the rules of a relay that was killed.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: edgegate-cleanup
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{- include "edgegate.aroundHook" "post-delete" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "edgegate.selector" "cleanup" | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "edgegate.relayPod" . | nindent 6 }}
      containers:
        - name: cleanup
          {{- include "edgegate.image" . | nindent 10 }}
          args: [install, clean-host, /var/lib/edgegate, --relay-port={{ int .Values.relay.port }}, --probe-socket=/tmp/probe]
          {{- include "edgegate.readinessProbe" . | nindent 10 }}
          resources: {{ toJson .Values.hooks.resources }}
          {{- include "edgegate.securityContext" (list "NET_ADMIN" "NET_RAW" "DAC_OVERRIDE") | nindent 10 }}
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: state, mountPath: /var/lib/edgegate}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
        - {name: tmp, emptyDir: {}}
        {{- if .Values.state.existingClaim }}
        - {name: state, emptyDir: {}}
        {{- else }}
        - {name: state, hostPath: {path: {{ quote .Values.state.hostPath }}, type: DirectoryOrCreate}}
        {{- end }}
{{- include "edgegate.hookJob" (dict "root" . "name" "restore" "events" "post-delete" "account" "edgegate-installer" "args" (list "install" "restore")) }}
