{{/*
Roles and their bindings. Takes a dict: root, component, subjects, rules as YAML, and optionally role
and annotations. The rules have the key `cluster`, a key for each namespace, and `Cloudcore` for the
namespace that cloudcore runs in. With no subjects, nothing is bound.
*/}}
{{- define "edgegate.roles" -}}
{{- $metadata := include "edgegate.rightsMetadata" . | fromYaml -}}
{{- $role := .role | default (print "edgegate:" .component) -}}
{{- $rules := fromYaml .rules -}}
{{- with $rules.Error }}{{ fail . }}{{ end }}
{{- with $rules.Cloudcore }}
{{- $theirs := include "edgegate.cloudcoreNamespace" $.root }}
{{- $_ := set (unset $rules "Cloudcore") $theirs (concat (get $rules $theirs | default list) . | uniq) }}
{{- end }}
{{- range $where, $list := $rules }}
{{- $kind := eq $where "cluster" | ternary "ClusterRole" "Role" }}
{{- $own := merge (eq $where "cluster" | ternary (dict "name" $role) (dict "name" $role "namespace" $where)) $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $own | nindent 2 }}
rules: {{- toYaml $list | nindent 2 }}
{{- with $.subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $own | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $role }}}
subjects: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* An account with its roles. Takes what edgegate.roles does, with a name in place of the subjects. */}}
{{- define "edgegate.account" -}}
{{- $account := dict "name" .name "namespace" .root.Release.Namespace }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- merge dict $account (include "edgegate.rightsMetadata" . | fromYaml) | toYaml | nindent 2 }}
{{- include "edgegate.roles" (merge (dict "subjects" (list (merge (dict "kind" "ServiceAccount") $account))) .) }}
{{- end }}

{{- define "edgegate.rightsMetadata" -}}
labels: {{- include "edgegate.labels" (list .root .component) | nindent 2 }}
{{- with .annotations }}
annotations: {{ toJson . }}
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
  - {apiGroups: [""], resources: [configmaps], resourceNames: [edgegate-access, edgegate-takeover, tunnelport, kube-root-ca.crt], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: {{ include "edgegate.breakMapNames" . }}, verbs: [get, patch]}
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
  # For the condition EdgeTunnelUnavailable, while no gateway runs.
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
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
  {{- if (include "edgegate.reach" . | fromJson).pods }}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  {{- end }}
kube-node-lease:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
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
  {{- include "edgegate.askingRules" (list "get" "edgegate-reader") | nindent 2 }}
  - {apiGroups: [apps], resources: [deployments, daemonsets], verbs: [get]}
Cloudcore:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cloudcore], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [cloudcore], verbs: [get]}
{{- end }}

{{/* Takes (list VERB ACCOUNT). The way to the gateways' admin port, and the token that they ask for there. */}}
{{- define "edgegate.askingRules" -}}
- {apiGroups: [""], resources: [services/proxy], resourceNames: ["https:edgegate:admin"], verbs: [{{ first . }}]}
- {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [{{ last . }}], verbs: [create]}
{{- end }}

{{/* Takes (list $ MAY_END_STREAMS). Neither role reads a Secret or a log, or dials any port but the admin port. */}}
{{- define "edgegate.peopleRules" -}}
{{- $root := first . -}}
cluster:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
kube-node-lease:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
kube-system:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cilium-config], verbs: [get]}
{{ quote $root.Release.Namespace }}:
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [edgegate-access, edgegate-takeover, tunnelport], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments, daemonsets], verbs: [get]}
  {{- include "edgegate.askingRules" (list "get" "edgegate-reader") | nindent 2 }}
  {{- if last . }}
  {{- include "edgegate.askingRules" (list "delete" "edgegate-operator") | nindent 2 }}
  {{- end }}
Cloudcore:
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cloudcore], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [cloudcore], verbs: [get]}
{{- end }}

{{- define "edgegate.cleanUpRules" -}}
cluster:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{ quote .Release.Namespace }}:
  - {apiGroups: [""], resources: [pods], resourceNames: [edgegate-doctor], verbs: [delete]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [edgegate], verbs: [get]}
{{- end }}
