{{- $core := .Values.cloudCore }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: cloudcore}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: cloudcore}
data:
  {{- $stream := genSelfSignedCert "cloudcore-stream" $core.modules.cloudHub.advertiseAddress nil 30 }}
  stream.pem: {{ print $stream.Cert $stream.Key | quote }}
  cloudcore.yaml: |
    modules:
      cloudHub:
        advertiseAddress: {{ toJson $core.modules.cloudHub.advertiseAddress }}
      cloudStream:
        enable: {{ $core.modules.cloudStream.enable }}
      iptablesManager:
        mode: {{ .Values.iptablesManager.mode }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cloudcore
  labels: {kubeedge: cloudcore}
spec:
  replicas: {{ $core.replicaCount }}
  {{- with $core.strategy }}
  strategy: {{ toJson . }}
  {{- end }}
  selector:
    matchLabels: {kubeedge: cloudcore}
  template:
    metadata:
      labels: {kubeedge: cloudcore}
    spec:
      serviceAccountName: cloudcore
      hostNetwork: {{ $core.hostNetWork }}
      tolerations: {{ toJson $core.tolerations }}
      nodeSelector: {{ toJson $core.nodeSelector }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: node-role.kubernetes.io/edge, operator: DoesNotExist}]
      containers:
        - name: cloudcore
          image: lab.invalid/cloudcore:{{ $core.image.tag }}
          ports: [{containerPort: 10000}, {containerPort: 10003}, {containerPort: 10004}]
          volumeMounts: [{name: conf, mountPath: /etc/kubeedge/config}]
      volumes: [{name: conf, configMap: {name: cloudcore}}]
---
apiVersion: v1
kind: Service
metadata: {name: cloudcore}
spec:
  selector: {kubeedge: cloudcore}
  type: {{ $core.hostNetWork | ternary "ClusterIP" "NodePort" }}
  ports:
    {{- range $name, $port := dict "cloudhub" 10000 "cloudstream" 10003 "tunnelport" 10004 }}
    - {name: {{ $name }}, port: {{ $port }}{{ if not $core.hostNetWork }}, nodePort: {{ add 20000 $port }}{{ end }}}
    {{- end }}
