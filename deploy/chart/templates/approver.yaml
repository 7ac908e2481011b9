{{- if .Values.approver.enabled }}
{{- $issuer := (include "edgegate.settings" . | fromJson).issuer }}
{{- $labels := include "edgegate.labels" (list . "approver") }}
{{- include "edgegate.account" (dict "root" . "name" "edgegate-csr-approver" "component" "approver" "rules" (include "edgegate.approverRules" .)) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: edgegate-csr-approver
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "edgegate.selector" "approver" | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      serviceAccountName: edgegate-csr-approver
      {{- include "edgegate.cloudPod" . | nindent 6 }}
      affinity: {{- include "edgegate.onCloudNodes" . | nindent 8 }}
      containers:
        - name: approver
          {{- include "edgegate.image" . | nindent 10 }}
          args:
            - approve
            - --requester=system:serviceaccount:{{ .Release.Namespace }}:edgegate
            - {{ print "--signer-name=" $issuer.signerName | quote }}
            {{- with $issuer.lifetime }}
            - {{ print "--max-lifetime=" . | quote }}
            {{- end }}
            {{- include "edgegate.directoryArgs" . | nindent 12 }}
          resources: {{ toJson .Values.approver.resources }}
          {{- include "edgegate.securityContext" list | nindent 10 }}
{{- end }}
