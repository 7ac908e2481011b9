cloudCore:
  image:
    tag: "1"
  hostNetWork: true
  replicaCount: 1
  strategy: {}
  tolerations: []
  nodeSelector: {}
  modules:
    cloudHub: {advertiseAddress: []}
    cloudStream: {enable: true}
iptablesManager: {mode: external}
