{{/* For what a hook needs, and which goes again when the hook ends. Takes the events. */}}
{{- define "edgegate.aroundHook" -}}
helm.sh/hook: {{ . }}
helm.sh/hook-weight: "-1"
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}

{{/* Takes a dict: root, account, args, and optionally mounts and volumes. */}}
{{- define "edgegate.hookPod" -}}
serviceAccountName: {{ .account }}
restartPolicy: Never
{{ include "edgegate.cloudPod" .root }}
affinity: {{- include "edgegate.notOnEdges" .root | nindent 2 }}
containers:
  - name: edgegate
    {{- include "edgegate.image" .root | nindent 4 }}
    args: {{ append .args (print "--namespace=" .root.Release.Namespace) | toJson }}
    terminationMessagePolicy: FallbackToLogsOnError
    resources: {{ toJson .root.Values.hooks.resources }}
    {{- include "edgegate.securityContext" list | nindent 4 }}
    volumeMounts: {{ .mounts | default list | toJson }}
volumes: {{ .volumes | default list | toJson }}
{{- end }}

{{/* Takes what edgegate.hookPod does, and name, events and keep. */}}
{{- define "edgegate.hookJob" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: edgegate-{{ .name }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{- include "edgegate.labels" (list .root "hook") | nindent 4 }}
  annotations:
    helm.sh/hook: {{ .events }}
    helm.sh/hook-delete-policy: before-hook-creation{{ if not .keep }},hook-succeeded{{ end }}
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 0
  # A Job that Helm has given up on must not change the cluster much later.
  activeDeadlineSeconds: 900
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {{- include "edgegate.labels" (list .root "hook") | nindent 8 }}
    spec: {{- include "edgegate.hookPod" . | nindent 6 }}
{{- end }}

{{/* What both of the hooks' accounts read. */}}
{{- define "edgegate.readingClusterRules" -}}
- {apiGroups: [""], resources: [nodes], verbs: [get, list]}
- {apiGroups: [""], resources: [nodes/proxy], verbs: [get]}
{{- end }}

{{- define "edgegate.readingRules" -}}
- {apiGroups: [""], resources: [pods], verbs: [get, list]}
- {apiGroups: [""], resources: [configmaps], verbs: [get]}
- {apiGroups: [""], resources: [secrets], resourceNames: [casecret], verbs: [get]}
- {apiGroups: [apps], resources: [deployments, daemonsets], verbs: [get]}
{{- end }}

{{- define "edgegate.doctorRules" -}}
cluster:
  {{- include "edgegate.readingClusterRules" . | nindent 2 }}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
  {{- if (include "edgegate.reach" . | fromJson).pods }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  {{- end }}
kube-system:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
{{ quote .Release.Namespace }}:
  {{- include "edgegate.readingRules" . | nindent 2 }}
  - {apiGroups: [""], resources: [pods/log, pods/proxy, serviceaccounts], verbs: [get]}
{{- end }}

{{- define "edgegate.installerRules" -}}
cluster:
  {{- include "edgegate.readingClusterRules" . | nindent 2 }}
  # For the trial of the signer.
  {{- include "edgegate.approvalRules" . | nindent 2 }}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, get, delete]}
  # For removing the gateway's annotation.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  # For taking over from the plain manifests.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles, clusterrolebindings, roles, rolebindings]
    resourceNames: [edgegate, edgegate-directory, edgegate-approve, edgegate-relay,
      edgegate-approver, edgegate-approver-directory, edgegate-approver-approve]
    verbs: [delete]
kube-system:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get]}
{{ quote .Release.Namespace }}:
  {{- include "edgegate.readingRules" . | nindent 2 }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cloudcore], verbs: [patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [edgegate-kubeedge-ca], verbs: [create, patch, delete]}
  # For restarting cloudcore inside its pod.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [cloudcore], verbs: [patch]}
  - apiGroups: ["", apps, batch]
    resources: [serviceaccounts, deployments, daemonsets, jobs, pods]
    resourceNames: [edgegate-relay, edgegate-approver, edgegate-prepare, edgegate-verify, edgegate-doctor]
    verbs: [delete]
{{- end }}
