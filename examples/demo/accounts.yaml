# The demo's teams. The members ada, sam, mei and pat apply the files beside this one; ivy has not begun.
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Account
metadata:
  name: shop
  labels: {example.com/demo: "true"}
spec:
  subjects:
  - {kind: User, name: ada, apiGroup: rbac.authorization.k8s.io}
  - {kind: Group, name: shop-team, apiGroup: rbac.authorization.k8s.io}
  space:
    limit: 5
    namePrefix: shop-
    clusterRole: kiosk-space-admin
    templateInstances:
    - spec: {template: isolation, sync: true}
    - spec: {template: default-limits, sync: true}
  roleBindings:
  - clusterRole: stallage-instance-view
    subjects: [{kind: User, name: ada, apiGroup: rbac.authorization.k8s.io}]
  webhooks: {enabled: true}
  secrets:
    stores: [{name: company, keyPrefixes: [teams/shop/]}]
---
apiVersion: config.kiosk.sh/v1alpha1
kind: AccountQuota
metadata:
  name: shop
  labels: {example.com/demo: "true"}
spec:
  account: shop
  quota:
    hard: {pods: "20", requests.cpu: "8", requests.memory: 16Gi}
---
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Account
metadata:
  name: search
  labels: {example.com/demo: "true"}
spec:
  subjects:
  - {kind: User, name: sam, apiGroup: rbac.authorization.k8s.io}
  - {kind: Group, name: search-team, apiGroup: rbac.authorization.k8s.io}
  space:
    limit: 4
    namePrefix: search-
    clusterRole: kiosk-space-admin
    templateInstances:
    - spec: {template: isolation, sync: true}
    - spec: {template: default-limits, sync: true}
---
apiVersion: config.kiosk.sh/v1alpha1
kind: AccountQuota
metadata:
  name: search
  labels: {example.com/demo: "true"}
spec:
  account: search
  quota:
    hard: {pods: "12", requests.cpu: "6", requests.memory: 24Gi}
---
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Account
metadata:
  name: ml
  labels: {example.com/demo: "true"}
spec:
  subjects:
  - {kind: User, name: mei, apiGroup: rbac.authorization.k8s.io}
  - {kind: Group, name: ml-team, apiGroup: rbac.authorization.k8s.io}
  space:
    limit: 2
    namePrefix: ml-
    clusterRole: kiosk-space-admin
    templateInstances:
    - spec: {template: isolation, sync: true}
    - spec: {template: default-limits, sync: true}
---
apiVersion: config.kiosk.sh/v1alpha1
kind: AccountQuota
metadata:
  name: ml
  labels: {example.com/demo: "true"}
spec:
  account: ml
  quota:
    hard: {pods: "8", requests.cpu: "24", requests.memory: 96Gi}
---
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Account
metadata:
  name: payments
  labels: {example.com/demo: "true"}
spec:
  subjects:
  - {kind: User, name: pat, apiGroup: rbac.authorization.k8s.io}
  - {kind: Group, name: payments-team, apiGroup: rbac.authorization.k8s.io}
  space:
    limit: 3
    namePrefix: payments-
    clusterRole: kiosk-space-admin
    templateInstances:
    - spec: {template: isolation, sync: true}
    - spec: {template: default-limits, sync: true}
  secrets:
    stores: [{name: company, keyPrefixes: [teams/payments/]}]
---
apiVersion: config.kiosk.sh/v1alpha1
kind: AccountQuota
metadata:
  name: payments
  labels: {example.com/demo: "true"}
spec:
  account: payments
  quota:
    hard: {pods: "16", requests.cpu: "8", requests.memory: 16Gi}
---
apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Account
metadata:
  name: interns
  labels: {example.com/demo: "true"}
spec:
  subjects:
  - {kind: User, name: ivy, apiGroup: rbac.authorization.k8s.io}
  - {kind: Group, name: interns-team, apiGroup: rbac.authorization.k8s.io}
  space:
    limit: 1
    namePrefix: interns-
    clusterRole: kiosk-space-admin
    templateInstances:
    - spec: {template: isolation, sync: true}
    - spec: {template: default-limits, sync: true}
---
apiVersion: config.kiosk.sh/v1alpha1
kind: AccountQuota
metadata:
  name: interns
  labels: {example.com/demo: "true"}
spec:
  account: interns
  quota:
    hard: {pods: "4", requests.cpu: "1", requests.memory: 2Gi}
