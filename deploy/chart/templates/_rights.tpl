{{/*
An account with its roles. Takes a dict: root, name, component, rules as YAML, and optionally role
and annotations. The rules have the key `cluster`, a key for each namespace, and `Cloudcore` for the
namespace that cloudcore runs in.
*/}}
{{- define "edgegate.account" -}}
{{- $metadata := dict "labels" (include "edgegate.labels" (list .root .component) | fromYaml) -}}
{{- with .annotations }}{{ $_ := set $metadata "annotations" . }}{{ end -}}
{{- $namespace := .root.Release.Namespace -}}
{{- $role := .role | default (print "edgegate:" .component) -}}
{{- $rules := fromYaml .rules -}}
{{- with $rules.Error }}{{ fail . }}{{ end }}
{{- with $rules.Cloudcore }}
{{- $theirs := include "edgegate.cloudcoreNamespace" $.root }}
{{- $_ := set (unset $rules "Cloudcore") $theirs (concat (get $rules $theirs | default list) . | uniq) }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- merge (dict "name" .name "namespace" $namespace) $metadata | toYaml | nindent 2 }}
{{- range $where, $list := $rules }}
{{- $kind := eq $where "cluster" | ternary "ClusterRole" "Role" }}
{{- $own := merge (eq $where "cluster" | ternary (dict "name" $role) (dict "name" $role "namespace" $where)) $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $own | nindent 2 }}
rules: {{- toYaml $list | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $own | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.name }}, namespace: {{ quote $namespace }}}
{{- end }}
{{- end }}

{{/* What decides which addresses are an edge node's own. */}}
{{- define "edgegate.directoryRules" -}}
- {apiGroups: [""], resources: [nodes, services], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [list, watch]}
{{- end }}

{{/* For finding the gateways. */}}
{{- define "edgegate.serviceRules" -}}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
{{- end }}

{{- define "edgegate.approvalRules" -}}
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [patch]}
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [{{ (include "edgegate.settings" . | fromJson).issuer.signerName | quote }}]
  verbs: [approve]
{{- end }}

{{- define "edgegate.gatewayRules" -}}
{{- $issuer := (include "edgegate.settings" . | fromJson).issuer -}}
cluster:
  {{- include "edgegate.directoryRules" . | nindent 2 }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list{{ if (include "edgegate.reach" . | fromJson).pods }}, watch{{ end }}]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  {{- if eq (lower $issuer.kind) "csr" }}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, get, delete]}
  {{- if eq (lower $issuer.approve) "internal" }}
  {{- include "edgegate.approvalRules" . | nindent 2 }}
  {{- end }}
  {{- end }}
kube-system:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [list, watch]}
{{- if ne .Release.Namespace "default" }}
# Events about Nodes live here.
default:
  - {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
{{ quote .Release.Namespace }}:
  {{- include "edgegate.serviceRules" . | nindent 2 }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [edgegate-takeover, tunnelport, kube-root-ca.crt], verbs: [list, watch]}
  {{- with include "edgegate.secretNames" . | fromJsonArray }}
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson . }}, verbs: [list, watch, patch]}
  {{- end }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
# For checking that cloudStream cannot be reached.
Cloudcore:
  {{- include "edgegate.serviceRules" . | nindent 2 }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cloudcore], verbs: [list, watch]}
{{- end }}

{{- define "edgegate.relayRules" -}}
cluster:
  {{- include "edgegate.directoryRules" . | nindent 2 }}
  # Gateways take a PROXY header from where a token with this right comes.
  - {apiGroups: [""], resources: [nodes/relay], verbs: [create]}
  {{- if (include "edgegate.reach" . | fromJson).isCaptured }}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/reach], verbs: [create]}
  {{- end }}
{{ quote .Release.Namespace }}:
  {{- include "edgegate.serviceRules" . | nindent 2 }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [edgegate-takeover], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [edgegate-takeover-reports], verbs: [patch]}
  # For telling an uninstall from a restart.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [edgegate-host-relay], verbs: [get, list, watch]}
# For finding the ways to cloudStream.
Cloudcore:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cloudcore], verbs: [list, watch]}
{{- end }}

{{/* The proof is a request for a log. nodes/proxy would be a shell on every node. */}}
{{- define "edgegate.takeoverRules" -}}
cluster:
  {{- include "edgegate.directoryRules" . | nindent 2 }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
{{ quote .Release.Namespace }}:
  {{- include "edgegate.serviceRules" . | nindent 2 }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [edgegate-takeover, edgegate-takeover-reports], verbs: [get, list, watch, patch]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [edgegate-host-relay], verbs: [get]}
{{- end }}

{{- define "edgegate.approverRules" -}}
cluster:
  {{- include "edgegate.directoryRules" . | nindent 2 }}
  {{- include "edgegate.approvalRules" . | nindent 2 }}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list, watch]}
  # For the condition EdgeTunnel, while no gateway runs.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{ quote .Release.Namespace }}:
  {{- include "edgegate.serviceRules" . | nindent 2 }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [edgegate-cloud-nodes], verbs: [get, patch]}
{{- end }}

{{/* Reads only. nodes/proxy would be a shell on every node, so doctor has the API server try a node by asking for a log. */}}
{{- define "edgegate.doctorRules" -}}
cluster:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
  {{- if (include "edgegate.reach" . | fromJson).pods }}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  {{- end }}
kube-system:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cilium-config], verbs: [get]}
{{- if ne .Release.Namespace "default" }}
default:
  - {apiGroups: [""], resources: [events], verbs: [list]}
{{- end }}
{{ quote .Release.Namespace }}:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [edgegate-takeover, tunnelport], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy, serviceaccounts], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments, daemonsets], verbs: [get]}
Cloudcore:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cloudcore], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [cloudcore], verbs: [get]}
{{- end }}
