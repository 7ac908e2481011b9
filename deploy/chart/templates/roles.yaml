{{- /* The roles for people. Each lets its holder get a token of the account of the same name, which has rights at gateways alone. */}}
{{- $bound := .Values.roles | default dict }}
{{- range $role, $right := dict "reader" (list "get" "nodes/tunnels") "operator" (list "delete" "nodes/streams") }}
{{- include "edgegate.roles" (dict "root" $ "component" $role "subjects" (get $bound (print $role "s"))
  "rules" (include "edgegate.peopleRules" (list $ (eq $role "operator")))) }}
{{- include "edgegate.account" (dict "root" $ "name" (print "edgegate-" $role) "component" $role "role" (print "edgegate:" $role "-token")
  "rules" (printf "cluster: [{apiGroups: [''], resources: [%s], verbs: [%s]}]" (last $right) (first $right))) }}
{{- end }}
