{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{- /* With --logs, Helm 3 asks for the log of a pod named after each of a test's objects. */}}
{{- include "edgegate.account" (dict "root" . "name" "edgegate-doctor" "role" "edgegate-doctor" "component" "doctor"
  "rules" (include "edgegate.doctorRules" .) "annotations" $hook) }}
---
apiVersion: v1
kind: Pod
metadata:
  name: edgegate-doctor
  namespace: {{ .Release.Namespace }}
  labels: {{- include "edgegate.labels" (list . "doctor") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  serviceAccountName: edgegate-doctor
  restartPolicy: Never
  {{- include "edgegate.cloudPod" . | nindent 2 }}
  affinity: {{- include "edgegate.onCloudNodes" . | nindent 4 }}
  containers:
    - name: doctor
      {{- include "edgegate.image" . | nindent 6 }}
      args: [doctor, --namespace={{ .Release.Namespace }}, --gateway-port={{ include "edgegate.port" (list . "kubelet") }}]
      resources: {{ toJson .Values.doctor.resources }}
      {{- include "edgegate.securityContext" list | nindent 6 }}
