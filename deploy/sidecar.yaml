# A strategic merge patch for cloudcore's Deployment.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cloudcore
spec:
  template:
    metadata:
      annotations:
        kubectl.kubernetes.io/default-container: cloudcore
    spec:
      containers:
        - name: edgegate
          image: localhost/edgegate:0.1.0
          args: [serve]
          # No readiness probe: a sidecar that is not ready takes cloudcore out of its Service,
          # and every edge offline. No ports either: the chart declares 10003 and 10004 already.
          livenessProbe:
            httpGet: {path: /healthz, port: 10006}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: edgegate-state, mountPath: /var/lib/edgegate}
            - {name: edgegate-spool, mountPath: /tmp}
      volumes:
        - {name: edgegate-state, emptyDir: {}}
        - {name: edgegate-spool, emptyDir: {}}
