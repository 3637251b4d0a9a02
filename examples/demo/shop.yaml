# A team that uses a little of everything.
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Space
metadata: {name: shop-web}
spec: {account: shop}
---
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Space
metadata: {name: shop-checkout}
spec: {account: shop}
---
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Space
metadata: {name: shop-staging}
spec: {account: shop}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: storefront, namespace: shop-web}
spec:
  replicas: 6
  selector: {matchLabels: {app: storefront}}
  template:
    metadata: {labels: {app: storefront}}
    spec:
      containers:
      - {name: storefront, image: "registry.k8s.io/pause:3.10", resources: {limits: {cpu: 500m, memory: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: cart, namespace: shop-checkout}
spec:
  replicas: 3
  selector: {matchLabels: {app: cart}}
  template:
    metadata: {labels: {app: cart}}
    spec:
      containers:
      - {name: cart, image: "registry.k8s.io/pause:3.10", resources: {limits: {cpu: 500m, memory: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: storefront, namespace: shop-staging}
spec:
  replicas: 2
  selector: {matchLabels: {app: storefront}}
  template:
    metadata: {labels: {app: storefront}}
    spec:
      containers:
      - {name: storefront, image: "registry.k8s.io/pause:3.10", resources: {limits: {cpu: 250m, memory: 512Mi}}}
---
apiVersion: external-secrets.io/v1
kind: ExternalSecret
metadata: {name: database, namespace: shop-web}
spec:
  secretStoreRef: {kind: ClusterSecretStore, name: company}
  dataFrom:
  - extract: {key: teams/shop/database}
---
apiVersion: stallage.dev/v1alpha1
kind: SpacePolicy
metadata: {name: production, namespace: shop-checkout}
spec:
  mutate:
  - {resources: [pods], labels: {environment: production}}
---
apiVersion: stallage.dev/v1alpha1
kind: SpaceWebhook
metadata: {name: sidecars, namespace: shop-web}
spec:
  type: Mutating
  certificateSecret: injector-tls
  webhooks:
  - name: sidecars.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig:
      service: {namespace: shop-web, name: injector, path: /mutate}
    objectSelector:
      matchLabels: {inject: "true"}   # no pod of the demo has this label
    rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
