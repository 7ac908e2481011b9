{{/*
Objects have fixed names, since a cluster has one edgegate and `doctor` looks them up. The names
differ from those in deploy/rbac.yaml, because Helm refuses to adopt those.
*/}}

{{- define "edgegate.selector" -}}
app.kubernetes.io/name: edgegate
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "edgegate.labels" -}}
{{- $ := first . -}}
{{ include "edgegate.selector" (last .) }}
app.kubernetes.io/instance: {{ $.Release.Name }}
app.kubernetes.io/version: {{ include "edgegate.labelValue" $.Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ include "edgegate.labelValue" (print $.Chart.Name "-" $.Chart.Version) }}
{{- end }}

{{/* Flux appends +DIGEST to a chart's version, and a label may hold neither a plus nor over 63 characters. */}}
{{- define "edgegate.labelValue" -}}
{{ regexReplaceAll "[^A-Za-z0-9]+$" (replace "+" "_" . | trunc 63) "" | quote }}
{{- end }}

{{/* Helm reads a tag such as 20261226 as a float. */}}
{{- define "edgegate.image" -}}
{{- $missing := "this chart is not from a release, so give its image with --set image.repository=REPOSITORY --set image.tag=TAG" -}}
{{- $repository := .Values.image.repository | default (index .Chart.Annotations "edgegate/image-repository") | required $missing -}}
{{- $tag := .Values.image.tag -}}
{{- if eq (toString $tag) "" -}}
{{- $tag = printf "%s@%s" .Chart.AppVersion (index .Chart.Annotations "edgegate/image-digest" | required $missing) -}}
{{- end -}}
image: {{ printf "%s:%v" $repository (kindIs "float64" $tag | ternary (int64 $tag) $tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "edgegate.cloudcoreLabels" -}}
{{ .Values.cloudcoreLabels | default (dict "kubeedge" "cloudcore") | toJson }}
{{- end }}

{{- define "edgegate.cloudcoreNamespace" -}}
{{ .Values.cloudcoreNamespace | default .Release.Namespace }}
{{- end }}

{{- define "edgegate.cloudcoreArgs" -}}
- --cloudcore-namespace={{ include "edgegate.cloudcoreNamespace" . }}
{{- range $key, $value := include "edgegate.cloudcoreLabels" . | fromJson }}
- {{ printf "--cloudcore-label=%s=%s" $key $value | quote }}
{{- end }}
{{- end }}

{{/* Takes a list of TCP ports, and gives them as a NetworkPolicy lists them. */}}
{{- define "edgegate.policyPorts" -}}
{{- $ports := list -}}
{{- range . }}{{ $ports = append $ports (dict "port" (int .) "protocol" "TCP") }}{{ end -}}
{{- uniq $ports | toJson -}}
{{- end }}

{{/* Takes (list $ COMPONENT PORTS). The spec of a policy that lets it dial the API server and those ports. */}}
{{- define "edgegate.policyForEgress" -}}
podSelector:
  matchLabels: {{- include "edgegate.selector" (index . 1) | nindent 4 }}
policyTypes: [Ingress, Egress]
egress:
  - ports: {{ include "edgegate.policyPorts" (concat (first .).Values.networkPolicy.apiServerPorts (last .)) }}
  # Some clusters give pods the API server by its name.
  - ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
    to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}}]
{{- end }}

{{- define "edgegate.onCloudNodes" -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      - matchExpressions:
          - {key: node-role.kubernetes.io/edge, operator: DoesNotExist}
          - {key: kubernetes.io/os, operator: In, values: [linux]}
{{- end }}

{{/*
For every pod but the relay's. cloudcore often runs on the control plane, and that may be the only cloud node.
The last two tolerations are the ones that Kubernetes would add; a Pod that lacks them cannot be applied twice.
*/}}
{{- define "edgegate.cloudPod" -}}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
tolerations:
  {{- range .Values.tolerations }}
  - {{ toJson . }}
  {{- end }}
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  - {key: node-role.kubernetes.io/master, operator: Exists, effect: NoSchedule}
  {{- range list "not-ready" "unreachable" }}
  {{- if not (contains (print "node.kubernetes.io/" .) (toJson $.Values.tolerations)) }}
  - {key: node.kubernetes.io/{{ . }}, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  {{- end }}
  {{- end }}
securityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
{{- end }}

{{/* Takes the capabilities to keep. Kubernetes gives them to root alone. */}}
{{- define "edgegate.securityContext" -}}
securityContext:
  {{ empty . | ternary "runAsNonRoot: true" "runAsUser: 0" }}
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: {{ toJson . }}
    {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* An HTTP probe could reach the other relay on the host's network during a rollout. */}}
{{- define "edgegate.readinessProbe" -}}
readinessProbe:
  exec: {command: [/usr/bin/edgegate, probe, /tmp/probe]}
  periodSeconds: 3
  timeoutSeconds: 5
{{- end }}

{{- define "edgegate.livenessProbe" -}}
livenessProbe:
  exec: {command: [/usr/bin/edgegate, probe, /tmp/probe, --alive]}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
