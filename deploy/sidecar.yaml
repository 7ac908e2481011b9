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
        # Containers start in this order, so cloudcore never waits for the gateway's image.
        - name: cloudcore
        - name: edgegate
          image: localhost/edgegate:0.1.0
          env:
            - {name: EDGEGATE_SIDECAR, value: "true"}
          # No probes: a sidecar that is not ready, or is restarted, takes cloudcore out of its
          # Service and every edge offline. No ports either: cloudcore declares 10003 and 10004.
          livenessProbe: null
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
            - {name: edgegate-settings, mountPath: /etc/edgegate}
      volumes:
        - {name: edgegate-state, emptyDir: {}}
        - {name: edgegate-spool, emptyDir: {}}
        - {name: edgegate-settings, configMap: {name: edgegate, optional: true}}
