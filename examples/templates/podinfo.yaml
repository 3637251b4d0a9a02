# A chart that members can install for themselves, once they may create instances (see account.yaml).
apiVersion: config.kiosk.sh/v1alpha1
kind: Template
metadata:
  name: podinfo
parameters:
- {name: REPLICAS, value: "1", validation: '^[1-3]$'}
resources:
  helm:
    chart:
      repository:
        repoUrl: oci://ghcr.io/stefanprodan/charts
        name: podinfo
        version: 6.7.1
    values: |
      replicaCount: ${{REPLICAS}}
      ui:
        message: Hello from ${namespace}
