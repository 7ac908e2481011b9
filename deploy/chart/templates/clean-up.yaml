{{- /* After an uninstall, this removes what no Helm object holds. */}}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{- $first := merge (dict "helm.sh/hook-weight" "-1") $hook }}
{{- $labels := include "edgegate.labels" (list . "clean-up") }}
{{- include "edgegate.account" (dict "root" . "name" "edgegate-clean-up" "component" "clean-up"
  "rules" (include "edgegate.cleanUpRules" .) "annotations" $first) }}
{{- if (.Values.networkPolicy | default dict).enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: edgegate-clean-up
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $first }}
spec: {{- include "edgegate.policyForEgress" (list . "clean-up" list) | nindent 2 }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: edgegate-clean-up
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $hook }}
spec:
  # It fails before Helm's wait of five minutes ends, so that Helm still removes its rights.
  activeDeadlineSeconds: 240
  backoffLimit: 3
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      serviceAccountName: edgegate-clean-up
      restartPolicy: Never
      {{- include "edgegate.cloudPod" . | nindent 6 }}
      affinity: {{- include "edgegate.onCloudNodes" . | nindent 8 }}
      containers:
        - name: clean-up
          {{- include "edgegate.image" . | nindent 10 }}
          args: [clean-up, --namespace={{ .Release.Namespace }}, --if-uninstalled]
          resources: {{ toJson .Values.doctor.resources }}
          {{- include "edgegate.securityContext" list | nindent 10 }}
