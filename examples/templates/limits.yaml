# Requests and limits for the containers that state none, so that a quota can count them.
apiVersion: config.kiosk.sh/v1alpha1
kind: Template
metadata:
  name: default-limits
parameters:
- {name: CPU_REQUEST, value: 100m, validation: '^\d+(m|\.\d+)?$'}
- {name: CPU_LIMIT, value: 500m, validation: '^\d+(m|\.\d+)?$'}
- {name: MEMORY, value: 256Mi, validation: '^\d+[MG]i$'}
resources:
  manifests:
  - apiVersion: v1
    kind: LimitRange
    metadata:
      name: default-limits
    spec:
      limits:
      - type: Container
        defaultRequest:
          cpu: ${CPU_REQUEST}
          memory: ${MEMORY}
        default:
          cpu: ${CPU_LIMIT}
          memory: ${MEMORY}
