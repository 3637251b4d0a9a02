# What an administrator sets up for the team TEAM.
apiVersion: external-secrets.io/v1
kind: ClusterSecretStore
metadata: {name: TEAM}
spec: {provider: {fake: {data: [{key: db, value: '{"password": "TEAM"}'}]}}}
---
apiVersion: config.kiosk.sh/v1alpha1
kind: Account
metadata: {name: TEAM}
spec:
  subjects: [{kind: User, name: TEAM-member}]
  space: {allowedAnnotations: [example.com/*], templateInstances: [{spec: {template: base}}]}
  roleBindings:
  - {clusterRole: admin, subjects: [{kind: User, name: TEAM-admin}]}
  - {clusterRole: edit, subjects: [{kind: User, name: TEAM-edit}]}
  - {clusterRole: view, subjects: [{kind: User, name: TEAM-view}]}
  webhooks: {enabled: true}
  secrets: {stores: [{name: TEAM, keyPrefixes: [""]}]}
---
apiVersion: config.kiosk.sh/v1alpha1
kind: AccountQuota
metadata: {name: TEAM}
spec: {account: TEAM, quota: {hard: {services: "10"}}}
---
apiVersion: config.kiosk.sh/v1alpha1
kind: Template
metadata: {name: TEAM}
resources: {manifests: [{apiVersion: v1, kind: ConfigMap, metadata: {name: own}}]}
---
apiVersion: stallage.dev/v1alpha1
kind: AccountPolicy
metadata: {name: TEAM}
spec: {accounts: [TEAM], mutate: [{resources: [services], labels: {team: TEAM}}]}
---
apiVersion: v1
kind: Namespace
metadata: {name: TEAM, labels: {kiosk.sh/account: TEAM}}
