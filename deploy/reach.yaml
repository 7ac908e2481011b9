# The further rights that reach needs without the chart. See docs/monitoring.md.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: edgegate-reach-pods
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edgegate-reach-pods
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edgegate-reach-pods}
subjects:
  - {kind: ServiceAccount, name: cloudcore, namespace: kubeedge}
  - {kind: ServiceAccount, name: edgegate-relay, namespace: kubeedge}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: edgegate-reach-relay
rules:
  - apiGroups: [""]
    resources: [nodes/reach]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edgegate-reach-relay
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edgegate-reach-relay}
subjects:
  - {kind: ServiceAccount, name: edgegate-relay, namespace: kubeedge}
