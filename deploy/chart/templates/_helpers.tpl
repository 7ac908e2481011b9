{{/*
Objects have fixed names, since a cluster has one edgegate and `doctor` looks them up. The names
differ from those in the plain manifests, because Helm refuses to adopt those.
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
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version }}
{{- end }}

{{/* Helm reads a tag such as 20261226 as a float. */}}
{{- define "edgegate.image" -}}
{{- $tag := .Values.image.tag | toString | eq "" | ternary .Chart.AppVersion .Values.image.tag -}}
{{- $repository := required "give the image with --set image.repository=REPOSITORY --set image.tag=TAG" .Values.image.repository -}}
image: {{ printf "%s:%v" $repository (kindIs "float64" $tag | ternary (int64 $tag) $tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* cloudcore's Deployment spec. It is empty under `helm template`. */}}
{{- define "edgegate.cloudcore" -}}
{{ (lookup "apps/v1" "Deployment" .Release.Namespace "cloudcore").spec | default dict | toJson }}
{{- end }}

{{- define "edgegate.notOnEdges" -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      - matchExpressions:
          - {key: node-role.kubernetes.io/edge, operator: DoesNotExist}
{{- end }}

{{/* For pods that may run wherever cloudcore may. */}}
{{- define "edgegate.cloudPod" -}}
{{- $cloudcore := include "edgegate.cloudcore" . | fromJson -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ concat .Values.tolerations (dig "template" "spec" "tolerations" list $cloudcore) | toJson }}
securityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
{{- end }}

{{/* For pods on every node that has a relay. */}}
{{- define "edgegate.relayPod" -}}
hostNetwork: true
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.relay.nodeSelector }}
tolerations: {{ toJson .Values.relay.tolerations }}
affinity: {{- include "edgegate.notOnEdges" . | nindent 2 }}
{{- end }}

{{/* Takes the capabilities to keep. Kubernetes gives them to root alone. */}}
{{- define "edgegate.securityContext" -}}
securityContext:
  {{ empty . | ternary "runAsNonRoot: true" "runAsUser: 0" }}
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL], add: {{ toJson . }}}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* An HTTP probe could reach the other pod on the host's network during a rollout. */}}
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
