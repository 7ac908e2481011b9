{{- /* These are no hooks, because `helm test` would report each as a test of its own. */}}
{{- include "edgegate.account" (dict "root" . "name" "edgegate-test" "component" "doctor" "rules" (include "edgegate.doctorRules" .)) }}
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
spec:
  serviceAccountName: edgegate-test
  restartPolicy: Never
  {{- include "edgegate.cloudPod" . | nindent 2 }}
  affinity: {{- include "edgegate.onCloudNodes" . | nindent 4 }}
  containers:
    - name: doctor
      {{- include "edgegate.image" . | nindent 6 }}
      args: [doctor, --namespace={{ .Release.Namespace }}, --gateway-port={{ include "edgegate.port" (list . "kubelet") }}]
      resources: {{ toJson .Values.doctor.resources }}
      {{- include "edgegate.securityContext" list | nindent 6 }}
