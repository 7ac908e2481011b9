{{- include "edgegate.account" (dict "root" . "name" "edgegate-installer" "component" "installer" "rules" (include "edgegate.installerRules" .)
  "annotations" (include "edgegate.aroundHook" "pre-install,pre-upgrade,post-delete" | fromYaml)) }}
{{- /* With --logs, Helm 3 asks for the log of a pod named after each of a test's objects. */}}
{{- include "edgegate.account" (dict "root" . "name" "edgegate-doctor" "role" "edgegate-doctor" "component" "doctor" "rules" (include "edgegate.doctorRules" .)
  "annotations" (include "edgegate.aroundHook" "post-install,post-upgrade,test" | fromYaml)) }}
