# Helm 4 takes post-renderers as plugins: helm plugin install charts/post-renderer
apiVersion: v1
type: postrenderer/v1
name: stallage-convert
version: 0.2.0
runtime: subprocess
runtimeConfig:
  platformCommand:
  - command: stallage
    args: [convert]
