# Values for KubeEdge's cloudcore chart.
cloudCore:
  modules:
    cloudStream:
      enable: false
