# Signing with a key on disk, for a cluster whose kubelet-serving signer is off.
# The CA must be the one in the API server's --kubelet-certificate-authority. These are k3s's paths.
# Only root can read them, so with the chart, mount them from a Secret with extraVolumes.
kubeconfig: /etc/edgegate/kubeconfig
issuer:
  kind: ca
  certFile: /var/lib/rancher/k3s/server/tls/server-ca.crt
  keyFile: /var/lib/rancher/k3s/server/tls/server-ca.key
certificates:
  # Edges report their own addresses. Nothing outside these ranges is ever signed.
  addressRanges: [192.168.0.0/16]
