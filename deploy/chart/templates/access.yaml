{{- /* The gateways watch this, so a change of the rules restarts no pod. */}}
{{- $rules := (include "edgegate.givenSettings" . | fromJson).access | default list }}
{{- if not (kindIs "slice" $rules) }}{{ fail "settings.access is not a list; begin each rule with a dash" }}{{ end }}
{{- range $rules }}{{ include "edgegate.checkRule" . }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: edgegate-access
  namespace: {{ .Release.Namespace }}
  labels: {{- include "edgegate.labels" (list . "gateway") | nindent 4 }}
data:
  access.yaml: {{ dict "version" 1 "access" $rules | toYaml | quote }}
