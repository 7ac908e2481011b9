{{- $port := print "--gateway-port=" (include "edgegate.port" (list . "kubelet")) }}
apiVersion: v1
kind: Pod
metadata:
  name: edgegate-doctor
  namespace: {{ .Release.Namespace }}
  labels: {{- include "edgegate.labels" (list . "hook") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec: {{- include "edgegate.hookPod" (dict "root" . "account" "edgegate-doctor" "args" (list "doctor" $port)) | nindent 2 }}
{{- if .Values.hooks.verify }}
{{- include "edgegate.hookJob" (dict "root" . "name" "verify" "events" "post-install,post-upgrade" "keep" true
  "account" "edgegate-doctor" "args" (list "install" "verify" $port)) }}
{{- end }}
