# cloudcore runs as a service on this host, and the cluster signs the certificates.
# The kubeconfig needs the rights in deploy/rbac.yaml.
kubeconfig: /etc/edgegate/kubeconfig
stateDir: /var/lib/edgegate
cluster:
  # While this file has cloudStream on, the gateway leaves its ports to cloudcore.
  cloudcoreConfigFile: /etc/kubeedge/config/cloudcore.yaml
