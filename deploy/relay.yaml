# The relay, on every host that is not an edge. It needs the roles in rbac.yaml.
# It is for the sidecar or a service on a host; the chart has its own. See docs/topologies.md.
---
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
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: edgegate-relay
  namespace: kubeedge
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: edgegate-relay}
  template:
    metadata:
      labels: {app.kubernetes.io/name: edgegate-relay}
    spec:
      serviceAccountName: edgegate-relay
      hostNetwork: true
      priorityClassName: system-node-critical
      # It must run beside the API server, whatever taints that host has.
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: node-role.kubernetes.io/edge, operator: DoesNotExist}
      containers:
        - name: relay
          image: localhost/edgegate:0.1.0
          args: [relay, "--host-address=$(HOST_IPS)"]
          env:
            - name: HOST_IPS
              # On the host's network these are the host's. status.hostIPs needs Kubernetes 1.29.
              valueFrom: {fieldRef: {fieldPath: status.podIPs}}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 1536Mi}
          securityContext:
            # Kubernetes gives added capabilities to root alone.
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
