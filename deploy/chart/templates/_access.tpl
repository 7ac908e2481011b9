{{/* Fails on an access rule that a gateway would refuse, as src/config/access.rs has it. */}}
{{- define "edgegate.checkRule" -}}
{{- if not (and (kindIs "map" .) (kindIs "string" .name) (kindIs "slice" .allow)) -}}
  {{- fail (printf "the access rule %s needs a `name` and a list in `allow`, as in {name: plant, nodes: [plant-*], allow: [logs]}" (toJson .)) -}}
{{- end -}}
{{- $rule := printf "the access rule %q" .name -}}
{{- range keys (omit . "name" "nodes" "labels" "allow") -}}
  {{- fail (printf "%s has the unknown key %q; the keys are name, nodes, labels and allow" $rule .) -}}
{{- end -}}

{{- $kinds := list "logs" "exec" "attach" "portForward" "metrics" "pods" "configz" "nodeLogs" "reach" -}}
{{- range .allow -}}
  {{- if not (has (toString . | lower) (join " " $kinds | lower | splitList " ")) -}}
    {{- fail (printf "%s allows %s, which is no kind of access; the kinds are %s" $rule (toJson .) (join ", " $kinds)) -}}
  {{- end -}}
{{- end -}}

{{- if not (or .nodes .labels) -}}
  {{- fail (printf "%s covers no node; give it `nodes` or `labels`, or `nodes: [\"*\"]` for all" $rule) -}}
{{- end -}}
{{- if or (and (hasKey . "nodes") (not (kindIs "slice" .nodes))) (and (hasKey . "labels") (not (kindIs "map" .labels))) -}}
  {{- fail (printf "%s needs a list in `nodes` and a map in `labels`, as in `nodes: [plant-*]` and `labels: {site: plant}`" $rule) -}}
{{- end -}}
{{- range .nodes -}}
  {{- $example := regexReplaceAll "\\*$" (toString .) "a" | lower -}}
  {{- if not (and (kindIs "string" .) (le (len $example) 253) (regexMatch "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$" $example)) -}}
    {{- fail (printf "%s lists %s; give a node's name, or the start of one and a *, and quote a number" $rule (toJson .)) -}}
  {{- end -}}
{{- end -}}
{{- range $key, $value := .labels -}}
  {{- /* Helm has by now turned an unquoted no into false and 007 into 7, which would match other nodes. */ -}}
  {{- if not (and (kindIs "string" $value) (regexMatch "^[-A-Za-z0-9_./]*$" (print $key $value))) -}}
    {{- fail (printf "%s has the label %s: %s, which no Node can have; write its value in quotes, as in `labels: {site: \"plant\"}`" $rule $key (toJson $value)) -}}
  {{- end -}}
{{- end -}}
{{- end }}
