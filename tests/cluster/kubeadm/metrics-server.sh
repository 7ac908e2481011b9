# shellcheck shell=bash
# metrics-server as a pod on the worker. It has the flags of its own manifest, and verifies kubelets.

metrics_server_objects() {
  cat <<YAML
apiVersion: v1
kind: Pod
metadata: {name: metrics-server, namespace: kubeedge, labels: {app: metrics-server}}
spec:
  nodeName: cloud
  serviceAccountName: metrics-server
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: lab.invalid/metrics-server:1
      args: [--cert-dir=/tmp, --secure-port=10250, --metric-resolution=15s, --kubelet-use-node-status-port,
        "--kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname"]
---
apiVersion: v1
kind: Service
metadata: {name: metrics-server, namespace: kubeedge}
spec: {selector: {app: metrics-server}, ports: [{port: 443, targetPort: 10250}]}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta1.metrics.k8s.io}
spec:
  {group: metrics.k8s.io, version: v1beta1, groupPriorityMinimum: 100, versionPriority: 100,
    service: {name: metrics-server, namespace: kubeedge}, insecureSkipTLSVerify: true}
YAML
}

start_metrics_server() {
  image metrics-server lab.invalid/metrics-server:1 "[\"${METRICS_SERVER_BIN##*/}\"]" none "$METRICS_SERVER_BIN"
  import cloud metrics-server
  account metrics-server
  bind metrics-server get,list,watch nodes,nodes/metrics,pods,configmaps
  k create clusterrolebinding lab-delegator --clusterrole system:auth-delegator --serviceaccount kubeedge:metrics-server
  metrics_server_objects | k create -f -
} >/dev/null
