# The separate approver, for `issuer.approve: external`. It needs the roles in rbac.yaml.
# Afterwards, take the gateway's own right away: kubectl delete clusterrolebinding edgegate-approve
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: edgegate-approver
  namespace: kubeedge
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: edgegate-approver
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edgegate-approver
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edgegate-approver}
subjects:
  - {kind: ServiceAccount, name: edgegate-approver, namespace: kubeedge}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edgegate-approver-directory
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edgegate-directory}
subjects:
  - {kind: ServiceAccount, name: edgegate-approver, namespace: kubeedge}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edgegate-approver-approve
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edgegate-approve}
subjects:
  - {kind: ServiceAccount, name: edgegate-approver, namespace: kubeedge}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: edgegate-approver
  namespace: kubeedge
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: edgegate-approver}
  template:
    metadata:
      labels: {app.kubernetes.io/name: edgegate-approver}
    spec:
      serviceAccountName: edgegate-approver
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: node-role.kubernetes.io/edge, operator: DoesNotExist}
      containers:
        - name: approver
          image: localhost/edgegate:0.1.0
          args: [approve]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
