# Adds the gateway and its rights to KubeEdge's cloudcore chart. Use it as a component, or
# through ./post-render. cloudStream must be off; values.yaml does that.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rbac.yaml
patches:
  - path: sidecar.yaml
    target: {kind: Deployment, name: cloudcore}
