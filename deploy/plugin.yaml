# Helm 4 takes post-renderers as plugins: helm plugin install ./deploy
apiVersion: v1
type: postrenderer/v1
name: edgegate
version: 0.1.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: ${HELM_PLUGIN_DIR}/post-render
