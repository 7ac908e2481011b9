{{- $settings := include "edgegate.settings" . | fromJson }}
{{- $args := list "install" "prepare" "--config=/etc/edgegate/edgegate.yaml" }}
{{- if not .Values.hostNetwork }}{{ $args = append $args "--behind-service" }}{{ end }}
{{- if eq $settings.tunnel.caFile (include "edgegate.caCopy" .) }}{{ $args = append $args "--copy-ca" }}{{ end }}
{{- range .Values.hooks.skipChecks }}{{ $args = append $args (print "--skip=" .) }}{{ end }}
# The new settings, which are checked before they replace the running gateway's.
apiVersion: v1
kind: ConfigMap
metadata:
  name: edgegate-next-settings
  namespace: {{ .Release.Namespace }}
  labels: {{- include "edgegate.labels" (list . "hook") | nindent 4 }}
  annotations: {{- include "edgegate.aroundHook" "pre-install,pre-upgrade" | nindent 4 }}
data:
  edgegate.yaml: | {{- toYaml $settings | nindent 4 }}
{{- include "edgegate.hookJob" (dict "root" . "name" "prepare" "events" "pre-install,pre-upgrade" "account" "edgegate-installer" "args" $args
  "mounts" (append .Values.extraVolumeMounts (dict "name" "settings" "mountPath" "/etc/edgegate"))
  "volumes" (append .Values.extraVolumes (dict "name" "settings" "configMap" (dict "name" "edgegate-next-settings")))) }}
