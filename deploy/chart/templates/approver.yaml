{{- $issuer := (include "edgegate.settings" . | fromJson).issuer }}
{{- if and .Values.approver.enabled (eq (lower $issuer.kind) "csr") (eq (lower $issuer.approve) "external") }}
{{- $labels := include "edgegate.labels" (list . "approver") }}
{{- include "edgegate.account" (dict "root" . "name" "edgegate-csr-approver" "component" "approver" "rules" (include "edgegate.approverRules" .)) }}
---
# The approver fills this with the names and addresses of the cloud's nodes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: edgegate-cloud-nodes
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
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
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "edgegate.cloudPod" . | nindent 6 }}
      affinity: {{- include "edgegate.onCloudNodes" . | nindent 8 }}
      containers:
        - name: approver
          {{- include "edgegate.image" . | nindent 10 }}
          args:
            - approve
            - --requester=system:serviceaccount:{{ .Release.Namespace }}:edgegate
            - --cloud-nodes=edgegate-cloud-nodes
            - --tunnel-conditions
            - {{ print "--signer-name=" $issuer.signerName | quote }}
            {{- with $issuer.lifetime }}
            - {{ print "--max-lifetime=" . | quote }}
            {{- end }}
            {{- include "edgegate.directoryArgs" . | nindent 12 }}
          resources: {{ toJson .Values.approver.resources }}
          {{- include "edgegate.securityContext" list | nindent 10 }}
{{- end }}
