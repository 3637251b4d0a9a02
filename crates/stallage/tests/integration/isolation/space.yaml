# What the team TEAM keeps in its Space.
apiVersion: v1
kind: Service
metadata: {name: own}
spec: {ports: [{port: 80}]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: own}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: own}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: own}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
---
apiVersion: config.kiosk.sh/v1alpha1
kind: TemplateInstance
metadata: {name: own}
spec: {template: TEAM}
---
apiVersion: stallage.dev/v1alpha1
kind: SpacePolicy
metadata: {name: own}
spec: {mutate: [{resources: [services], labels: {stage: test}}]}
---
apiVersion: stallage.dev/v1alpha1
kind: SpaceWebhook
metadata: {name: own}
spec:
  type: Validating
  certificateSecret: hook-tls
  webhooks:
  - name: hook.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig: {service: {namespace: TEAM, name: hook}}
    rules: [{apiGroups: [""], apiVersions: [v1], resources: [services], operations: [CREATE]}]
---
apiVersion: external-secrets.io/v1
kind: SecretStore
metadata: {name: own}
spec: {provider: {fake: {data: [{key: a, value: b}]}}}
---
apiVersion: external-secrets.io/v1
kind: ExternalSecret
metadata: {name: own}
spec: {secretStoreRef: {kind: ClusterSecretStore, name: TEAM}, dataFrom: [{extract: {key: db}}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: own}
spec:
  replicas: 0
  selector: {matchLabels: {app: own}}
  template:
    metadata: {labels: {app: own}}
    spec: {containers: [{name: app, image: registry.example.com/app:1}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: own}
spec:
  replicas: 0
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  selector: {matchLabels: {app: own-set}}
  template:
    metadata: {labels: {app: own-set}}
    spec: {containers: [{name: app, image: registry.example.com/app:1}]}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: root}
---
apiVersion: v1
kind: Pod
metadata: {name: own}
spec: {serviceAccountName: root, containers: [{name: app, image: registry.example.com/app:1}]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: root}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: root, namespace: TEAM}]
