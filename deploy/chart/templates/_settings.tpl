{{/* The value `settings` as JSON, whether it was given as keys or as text. */}}
{{- define "edgegate.givenSettings" -}}
{{- $settings := .Values.settings | default dict -}}
{{- if kindIs "string" $settings -}}
  {{- if gt (len (regexFindAll "(?m)^access *:" $settings 2)) 1 }}{{ fail "settings has `access` twice; put all rules in one list" }}{{ end -}}
  {{- $settings = fromYaml $settings -}}
  {{- with $settings.Error }}{{ fail (print "settings is not valid YAML: " .) }}{{ end -}}
{{- end -}}
{{- toJson $settings -}}
{{- end }}

{{/* What a gateway's pod carries, as JSON: the settings without the access rules, with the chart's own keys and defaults. */}}
{{- define "edgegate.settings" -}}
{{- $settings := omit (include "edgegate.givenSettings" . | fromJson) "access" -}}
{{- range $key := list "kubeconfig" "nodes" "stateDir" -}}
  {{- if hasKey $settings $key }}{{ fail (printf "settings.%s does not apply to the chart; remove it" $key) }}{{ end -}}
{{- end -}}
{{- range $key := list "namespace" "cloudcoreNamespace" "gatewayService" "steered" "advertiseAddress" "cloudcoreConfigFile" "accessConfigMap" -}}
  {{- if hasKey ($settings.cluster | default dict) $key }}{{ fail (printf "settings.cluster.%s does not apply to the chart; remove it" $key) }}{{ end -}}
{{- end -}}
{{- /* The schema cannot look into text. A misspelt or misplaced `access` would take every rule out of force. */ -}}
{{- range $name, $section := $settings -}}
  {{- if regexMatch "\"(access|allow)\":" (toJson $section) -}}
    {{- fail (printf "settings.%s holds access rules; put them under `access`, and do not indent that" $name) -}}
  {{- end -}}
{{- end -}}
{{- range keys (omit $settings "cluster" "issuer" "certificates" "clients" "tunnel" "edge" "reach" "spoolDir" "sharedAddressPorts" "listen" "log" "audit" "limits") -}}
  {{- fail (printf "settings.%s is unknown; docs/settings.md lists every key" .) -}}
{{- end -}}

{{- if hasKey ($settings.certificates | default dict) "secrets" }}{{ fail "settings.certificates.secrets does not apply to the chart; set state.secrets instead" }}{{ end -}}

{{/* docs/settings.md lists those that differ from the program's defaults. The rest repeats those that other templates need. */}}
{{- $defaults := dict
  "cluster" (dict "namespace" .Release.Namespace "gatewayService" "edgegate" "steered" true "accessConfigMap" "edgegate-access")
  "certificates" (dict "addressRanges" list)
  "issuer" (dict "kind" "csr" "signerName" "kubernetes.io/kubelet-serving" "approve" (.Values.approver.enabled | ternary "external" "internal"))
  "tunnel" (dict "caFile" (include "edgegate.kubeedgeCa" .) "selfSigned" (empty ($settings.tunnel | default dict).certFile))
  "listen" (dict "kubelet" 10003 "tunnel" 10004 "admin" ":10005") -}}
{{- range $name, $keys := $defaults -}}
  {{- $section := get $settings $name | default dict -}}
  {{- range $key, $value := $keys -}}
    {{- if not (hasKey $section $key) }}{{ $_ := set $section $key $value }}{{ end -}}
  {{- end -}}
  {{- $_ := set $settings $name $section -}}
{{- end -}}
{{- with .Values.cloudcoreNamespace }}{{ $_ := set $settings.cluster "cloudcoreNamespace" . }}{{ end -}}
{{- if and (eq (lower $settings.issuer.kind) "csr") (not .Values.state.existingClaim) -}}
  {{- $_ := set $settings.certificates "secrets" (int .Values.state.secrets) -}}
{{- end -}}
{{- toJson $settings -}}
{{- end }}

{{/* The Secrets that hold the certificates, as a JSON list. */}}
{{- define "edgegate.secretNames" -}}
{{- $names := list -}}
{{- range until (int (include "edgegate.settings" . | fromJson).certificates.secrets) -}}
  {{- $names = append $names (print "edgegate-certificates-" .) -}}
{{- end -}}
{{- toJson $names -}}
{{- end }}

{{/* The ConfigMaps that hold the nodes' breaks, as a JSON list. */}}
{{- define "edgegate.breakMapNames" -}}
{{- $names := list -}}
{{- range until 16 }}{{ $names = append $names (print "edgegate-breaks-" .) }}{{ end -}}
{{- toJson $names -}}
{{- end }}

{{- define "edgegate.kubeedgeCa" -}}/etc/edgegate-ca/ca.der{{- end }}

{{/* Takes (list $ LISTENER), and gives its port. */}}
{{- define "edgegate.port" -}}
{{- $listen := (include "edgegate.settings" (first .) | fromJson).listen -}}
{{- get $listen (last .) | toString | regexFind "[0-9]+$" -}}
{{- end }}

{{- define "edgegate.relayMetricsPort" -}}{{ .Values.relay.metricsPort | default 10008 | int }}{{- end }}

{{/* settings.limits.drain in whole seconds, rounded up. */}}
{{- define "edgegate.drainSeconds" -}}
{{- $drain := ((include "edgegate.settings" . | fromJson).limits | default dict).drain | default "25s" -}}
{{- $seconds := 0.0 -}}
{{- range regexFindAll "[0-9.]+ *[a-z]+" (toString $drain | lower) -1 -}}
  {{- $unit := regexFind "ms|milli|[a-z]" . -}}
  {{- $seconds = addf $seconds (mulf (regexFind "[0-9.]+" .) (get (dict "s" 1 "m" 60 "h" 3600 "d" 86400) $unit | default 0.001)) -}}
{{- end -}}
{{- ceil $seconds | int -}}
{{- end }}

{{/* The relay and the approver keep to the gateway's ranges. */}}
{{- define "edgegate.directoryArgs" -}}
{{- $ranges := (include "edgegate.settings" . | fromJson).certificates.addressRanges | default list -}}
- --namespace={{ .Release.Namespace }}
- --gateway-service=edgegate
{{- range kindIs "string" $ranges | ternary (list $ranges) $ranges }}
- {{ print "--address-range=" . | quote }}
{{- end }}
{{- end }}

{{/* settings.reach as JSON, with a list of ports and booleans, however they were typed. */}}
{{- define "edgegate.reach" -}}
{{- $reach := (include "edgegate.settings" . | fromJson).reach | default dict -}}
{{- $ports := $reach.nodePorts | default list -}}
{{- $ports = kindIs "slice" $ports | ternary $ports (list $ports) -}}
{{- $pods := has ($reach.pods | toString | lower) (list "true" "yes" "y" "on") -}}
{{- $isOn := or $pods (not (empty $ports)) -}}
{{- dict "nodePorts" $ports "pods" $pods "isOn" $isOn "isCaptured" (and $isOn (not (empty .Values.relay.reachRanges))) | toJson -}}
{{- end }}
