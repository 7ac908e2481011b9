{{- include "edgegate.account" (dict "root" . "name" "edgegate-installer" "component" "installer" "rules" (include "edgegate.installerRules" .)
  "annotations" (include "edgegate.aroundHook" "pre-install,pre-upgrade,post-delete" | fromYaml)) }}
{{- include "edgegate.account" (dict "root" . "name" "edgegate-doctor" "component" "doctor" "rules" (include "edgegate.doctorRules" .)
  "annotations" (include "edgegate.aroundHook" "post-install,post-upgrade,test" | fromYaml)) }}
