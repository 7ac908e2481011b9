# Values for KubeEdge's cloudcore chart.
cloudCore:
  modules:
    cloudStream:
      enable: false
  # On the host's network, a new pod cannot start beside the old one.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
