# The least rights that `edgegate serve` needs, for a gateway on a host, as the account
# kubeedge/cloudcore. The chart has rights of its own.
---
# What decides which addresses are an edge node's own. The relay and the approver read it too.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: edgegate-directory
rules:
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [tunnelport]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: edgegate
rules:
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create, get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: edgegate-approve
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval]
    verbs: [patch]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kubelet-serving]
    verbs: [approve]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: edgegate
  namespace: kubeedge
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [casecret, cloudcoresecret]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kube-root-ca.crt, cloudcore]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Events about Nodes live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: edgegate
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edgegate-directory
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edgegate-directory}
subjects:
  - {kind: ServiceAccount, name: cloudcore, namespace: kubeedge}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edgegate
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edgegate}
subjects:
  - {kind: ServiceAccount, name: cloudcore, namespace: kubeedge}
---
# With `issuer.approve: external`, delete this binding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edgegate-approve
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edgegate-approve}
subjects:
  - {kind: ServiceAccount, name: cloudcore, namespace: kubeedge}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: edgegate
  namespace: kubeedge
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: edgegate}
subjects:
  - {kind: ServiceAccount, name: cloudcore, namespace: kubeedge}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: edgegate
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: edgegate}
subjects:
  - {kind: ServiceAccount, name: cloudcore, namespace: kubeedge}
---
# For the client CA.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: edgegate
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects:
  - {kind: ServiceAccount, name: cloudcore, namespace: kubeedge}
---
# For `edgegate relay`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: edgegate-relay
  namespace: kubeedge
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edgegate-relay
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edgegate-directory}
subjects:
  - {kind: ServiceAccount, name: edgegate-relay, namespace: kubeedge}
---
# `edgegate approve` needs this role, edgegate-directory and edgegate-approve. Nobody has it until you bind it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: edgegate-approver
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [list, watch]
