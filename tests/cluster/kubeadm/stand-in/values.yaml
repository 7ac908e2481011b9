cloudCore:
  image: {tag: "1"}
  hostNetWork: true
  tolerations: []
  nodeSelector: {}
  modules:
    cloudHub: {advertiseAddress: []}
    cloudStream: {enable: true}
iptablesManager: {mode: external}
