# What Stallage 0.1.0 stored, by its key under /registry in etcd. upgrade.rs says how it was made.

- key: apiextensions.k8s.io/customresourcedefinitions/accountpolicies.stallage.dev
  object:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      annotations: {"stallage.dev/digest": "54979c055b4d8ffa40295b5130920e45", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "accountpolicies.stallage.dev"
      uid: "5ed001df-deb0-4514-945e-ee90ffc06e97"
      managedFields: [{"apiVersion": "apiextensions.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:group": {}, "f:names": {"f:kind": {}, "f:plural": {}, "f:singular": {}}, "f:scope": {}, "f:versions": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      conversion: {"strategy": "None"}
      group: "stallage.dev"
      names: {"kind": "AccountPolicy", "listKind": "AccountPolicyList", "plural": "accountpolicies", "singular": "accountpolicy"}
      scope: "Cluster"
      versions: [{"name": "v1alpha1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": true, "subresources": {"status": {}}}]
    status:
      acceptedNames: {"kind": "AccountPolicy", "listKind": "AccountPolicyList", "plural": "accountpolicies", "singular": "accountpolicy"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "no conflicts found", "reason": "NoConflicts", "status": "True", "type": "NamesAccepted"}, {"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "the initial names have been accepted", "reason": "InitialNamesAccepted", "status": "True", "type": "Established"}]
      storedVersions: ["v1alpha1"]

- key: apiextensions.k8s.io/customresourcedefinitions/accountquotas.config.kiosk.sh
  object:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      annotations: {"stallage.dev/digest": "12b2bac700ea2ddd7f08e438897965c2", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "accountquotas.config.kiosk.sh"
      uid: "52be8f76-f76b-456e-ab86-a1c131326671"
      managedFields: [{"apiVersion": "apiextensions.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:group": {}, "f:names": {"f:kind": {}, "f:plural": {}, "f:singular": {}}, "f:scope": {}, "f:versions": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      conversion: {"strategy": "None"}
      group: "config.kiosk.sh"
      names: {"kind": "AccountQuota", "listKind": "AccountQuotaList", "plural": "accountquotas", "singular": "accountquota"}
      scope: "Cluster"
      versions: [{"name": "v1alpha1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": true, "subresources": {"status": {}}}]
    status:
      acceptedNames: {"kind": "AccountQuota", "listKind": "AccountQuotaList", "plural": "accountquotas", "singular": "accountquota"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "no conflicts found", "reason": "NoConflicts", "status": "True", "type": "NamesAccepted"}, {"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "the initial names have been accepted", "reason": "InitialNamesAccepted", "status": "True", "type": "Established"}]
      storedVersions: ["v1alpha1"]

- key: apiextensions.k8s.io/customresourcedefinitions/accounts.config.kiosk.sh
  object:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      annotations: {"stallage.dev/digest": "d5345590e8352fb6464635624ce0d72c", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:01Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "accounts.config.kiosk.sh"
      uid: "5b0ddc3d-de77-4ab9-8d71-f2938174c16e"
      managedFields: [{"apiVersion": "apiextensions.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:group": {}, "f:names": {"f:kind": {}, "f:plural": {}, "f:singular": {}}, "f:scope": {}, "f:versions": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:01Z"}]
    spec:
      conversion: {"strategy": "None"}
      group: "config.kiosk.sh"
      names: {"kind": "Account", "listKind": "AccountList", "plural": "accounts", "singular": "account"}
      scope: "Cluster"
      versions: [{"name": "v1alpha1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": true, "subresources": {"status": {}}}]
    status:
      acceptedNames: {"kind": "Account", "listKind": "AccountList", "plural": "accounts", "singular": "account"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:58:01Z", "message": "no conflicts found", "reason": "NoConflicts", "status": "True", "type": "NamesAccepted"}, {"lastTransitionTime": "2026-12-30T03:58:01Z", "message": "the initial names have been accepted", "reason": "InitialNamesAccepted", "status": "True", "type": "Established"}]
      storedVersions: ["v1alpha1"]

- key: apiextensions.k8s.io/customresourcedefinitions/clustersecretstores.external-secrets.io
  object:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      annotations: {"stallage.dev/digest": "6461f677d8d44a2207826eb89e609b81", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "clustersecretstores.external-secrets.io"
      uid: "d6a73942-8d08-48d0-8316-d5665afd5a77"
      managedFields: [{"apiVersion": "apiextensions.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:group": {}, "f:names": {"f:categories": {}, "f:kind": {}, "f:plural": {}, "f:shortNames": {}, "f:singular": {}}, "f:scope": {}, "f:versions": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      conversion: {"strategy": "None"}
      group: "external-secrets.io"
      names: {"categories": ["external-secrets"], "kind": "ClusterSecretStore", "listKind": "ClusterSecretStoreList", "plural": "clustersecretstores", "shortNames": ["css"], "singular": "clustersecretstore"}
      scope: "Cluster"
      versions: [{"name": "v1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": true, "subresources": {"status": {}}}, {"name": "v1beta1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": false, "subresources": {"status": {}}}]
    status:
      acceptedNames: {"categories": ["external-secrets"], "kind": "ClusterSecretStore", "listKind": "ClusterSecretStoreList", "plural": "clustersecretstores", "shortNames": ["css"], "singular": "clustersecretstore"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "no conflicts found", "reason": "NoConflicts", "status": "True", "type": "NamesAccepted"}, {"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "the initial names have been accepted", "reason": "InitialNamesAccepted", "status": "True", "type": "Established"}]
      storedVersions: ["v1"]

- key: apiextensions.k8s.io/customresourcedefinitions/externalsecrets.external-secrets.io
  object:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      annotations: {"stallage.dev/digest": "d0032fe5ab52625e0b71f6418f269e40", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "externalsecrets.external-secrets.io"
      uid: "8a5f66b5-7c26-47a5-b238-0ce15df7544e"
      managedFields: [{"apiVersion": "apiextensions.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:group": {}, "f:names": {"f:categories": {}, "f:kind": {}, "f:plural": {}, "f:shortNames": {}, "f:singular": {}}, "f:scope": {}, "f:versions": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      conversion: {"strategy": "None"}
      group: "external-secrets.io"
      names: {"categories": ["external-secrets"], "kind": "ExternalSecret", "listKind": "ExternalSecretList", "plural": "externalsecrets", "shortNames": ["es"], "singular": "externalsecret"}
      scope: "Namespaced"
      versions: [{"name": "v1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": true, "subresources": {"status": {}}}, {"name": "v1beta1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": false, "subresources": {"status": {}}}]
    status:
      acceptedNames: {"categories": ["external-secrets"], "kind": "ExternalSecret", "listKind": "ExternalSecretList", "plural": "externalsecrets", "shortNames": ["es"], "singular": "externalsecret"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "no conflicts found", "reason": "NoConflicts", "status": "True", "type": "NamesAccepted"}, {"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "the initial names have been accepted", "reason": "InitialNamesAccepted", "status": "True", "type": "Established"}]
      storedVersions: ["v1"]

- key: apiextensions.k8s.io/customresourcedefinitions/secretstores.external-secrets.io
  object:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      annotations: {"stallage.dev/digest": "cc6f120341900a5712ac778ff5b6793f", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "secretstores.external-secrets.io"
      uid: "88d1d440-936c-4c24-870e-e875842da3dd"
      managedFields: [{"apiVersion": "apiextensions.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:group": {}, "f:names": {"f:categories": {}, "f:kind": {}, "f:plural": {}, "f:shortNames": {}, "f:singular": {}}, "f:scope": {}, "f:versions": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      conversion: {"strategy": "None"}
      group: "external-secrets.io"
      names: {"categories": ["external-secrets"], "kind": "SecretStore", "listKind": "SecretStoreList", "plural": "secretstores", "shortNames": ["ss"], "singular": "secretstore"}
      scope: "Namespaced"
      versions: [{"name": "v1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": true, "subresources": {"status": {}}}, {"name": "v1beta1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": false, "subresources": {"status": {}}}]
    status:
      acceptedNames: {"categories": ["external-secrets"], "kind": "SecretStore", "listKind": "SecretStoreList", "plural": "secretstores", "shortNames": ["ss"], "singular": "secretstore"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "no conflicts found", "reason": "NoConflicts", "status": "True", "type": "NamesAccepted"}, {"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "the initial names have been accepted", "reason": "InitialNamesAccepted", "status": "True", "type": "Established"}]
      storedVersions: ["v1"]

- key: apiextensions.k8s.io/customresourcedefinitions/spacepolicies.stallage.dev
  object:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      annotations: {"stallage.dev/digest": "f6510b8f833324eedcefd188436092b4", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "spacepolicies.stallage.dev"
      uid: "50b93327-a583-4b98-9e3b-d05b92ef1319"
      managedFields: [{"apiVersion": "apiextensions.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:group": {}, "f:names": {"f:kind": {}, "f:plural": {}, "f:singular": {}}, "f:scope": {}, "f:versions": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      conversion: {"strategy": "None"}
      group: "stallage.dev"
      names: {"kind": "SpacePolicy", "listKind": "SpacePolicyList", "plural": "spacepolicies", "singular": "spacepolicy"}
      scope: "Namespaced"
      versions: [{"name": "v1alpha1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": true, "subresources": {"status": {}}}]
    status:
      acceptedNames: {"kind": "SpacePolicy", "listKind": "SpacePolicyList", "plural": "spacepolicies", "singular": "spacepolicy"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "no conflicts found", "reason": "NoConflicts", "status": "True", "type": "NamesAccepted"}, {"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "the initial names have been accepted", "reason": "InitialNamesAccepted", "status": "True", "type": "Established"}]
      storedVersions: ["v1alpha1"]

- key: apiextensions.k8s.io/customresourcedefinitions/spacewebhooks.stallage.dev
  object:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      annotations: {"stallage.dev/digest": "bacae094d3c241abb899120b2361384f", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "spacewebhooks.stallage.dev"
      uid: "1d01b5f9-5da9-40e2-8bab-978e464b0f34"
      managedFields: [{"apiVersion": "apiextensions.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:group": {}, "f:names": {"f:kind": {}, "f:plural": {}, "f:singular": {}}, "f:scope": {}, "f:versions": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      conversion: {"strategy": "None"}
      group: "stallage.dev"
      names: {"kind": "SpaceWebhook", "listKind": "SpaceWebhookList", "plural": "spacewebhooks", "singular": "spacewebhook"}
      scope: "Namespaced"
      versions: [{"name": "v1alpha1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": true, "subresources": {"status": {}}}]
    status:
      acceptedNames: {"kind": "SpaceWebhook", "listKind": "SpaceWebhookList", "plural": "spacewebhooks", "singular": "spacewebhook"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "no conflicts found", "reason": "NoConflicts", "status": "True", "type": "NamesAccepted"}, {"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "the initial names have been accepted", "reason": "InitialNamesAccepted", "status": "True", "type": "Established"}]
      storedVersions: ["v1alpha1"]

- key: apiextensions.k8s.io/customresourcedefinitions/templateinstances.config.kiosk.sh
  object:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      annotations: {"stallage.dev/digest": "53dba6ed67fcb526f21380bf0c9ffcdc", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "templateinstances.config.kiosk.sh"
      uid: "3df658c9-39a3-422b-b227-3f8aa0f9d41f"
      managedFields: [{"apiVersion": "apiextensions.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:group": {}, "f:names": {"f:kind": {}, "f:plural": {}, "f:singular": {}}, "f:scope": {}, "f:versions": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      conversion: {"strategy": "None"}
      group: "config.kiosk.sh"
      names: {"kind": "TemplateInstance", "listKind": "TemplateInstanceList", "plural": "templateinstances", "singular": "templateinstance"}
      scope: "Namespaced"
      versions: [{"name": "v1alpha1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": true, "subresources": {"status": {}}}]
    status:
      acceptedNames: {"kind": "TemplateInstance", "listKind": "TemplateInstanceList", "plural": "templateinstances", "singular": "templateinstance"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "no conflicts found", "reason": "NoConflicts", "status": "True", "type": "NamesAccepted"}, {"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "the initial names have been accepted", "reason": "InitialNamesAccepted", "status": "True", "type": "Established"}]
      storedVersions: ["v1alpha1"]

- key: apiextensions.k8s.io/customresourcedefinitions/templates.config.kiosk.sh
  object:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      annotations: {"stallage.dev/digest": "3934339c5972745c4483a87b4acbd774", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "templates.config.kiosk.sh"
      uid: "20f3b500-02dd-459f-8e4a-306de3f30578"
      managedFields: [{"apiVersion": "apiextensions.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:group": {}, "f:names": {"f:kind": {}, "f:plural": {}, "f:singular": {}}, "f:scope": {}, "f:versions": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      conversion: {"strategy": "None"}
      group: "config.kiosk.sh"
      names: {"kind": "Template", "listKind": "TemplateList", "plural": "templates", "singular": "template"}
      scope: "Cluster"
      versions: [{"name": "v1alpha1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}, "served": true, "storage": true}]
    status:
      acceptedNames: {"kind": "Template", "listKind": "TemplateList", "plural": "templates", "singular": "template"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "no conflicts found", "reason": "NoConflicts", "status": "True", "type": "NamesAccepted"}, {"lastTransitionTime": "2026-12-30T03:58:02Z", "message": "the initial names have been accepted", "reason": "InitialNamesAccepted", "status": "True", "type": "Established"}]
      storedVersions: ["v1alpha1"]

- key: namespaces/blue-db
  object:
    apiVersion: v1
    kind: Namespace
    metadata:
      annotations: {"stallage.dev/reservation": "79wp4ssc9t76s8cf"}
      creationTimestamp: "2026-12-30T03:59:30Z"
      labels: {"kiosk.sh/account": "blue", "kubernetes.io/metadata.name": "blue-db"}
      name: "blue-db"
      uid: "1f738b22-d0c3-42ae-934c-7ebe74d9df4a"
    spec:
      finalizers: ["kubernetes"]
    status:
      phase: "Active"

- key: namespaces/blue-web
  object:
    apiVersion: v1
    kind: Namespace
    metadata:
      annotations: {"stallage.dev/reservation": "zn7zf9s8fbh8fx2f"}
      creationTimestamp: "2026-12-30T03:59:28Z"
      labels: {"kiosk.sh/account": "blue", "kubernetes.io/metadata.name": "blue-web"}
      name: "blue-web"
      uid: "17e42a15-2ea8-4f80-a333-5dc0a871fb43"
    spec:
      finalizers: ["kubernetes"]
    status:
      phase: "Active"

- key: namespaces/green-app
  object:
    apiVersion: v1
    kind: Namespace
    metadata:
      annotations: {"stallage.dev/pod-security": "{\"pod-security.kubernetes.io/enforce\":{\"to\":\"restricted\"},\"pod-security.kubernetes.io/warn\":{\"to\":\"restricted\"}}", "stallage.dev/reservation": "j4gbj64wvdxtpwwp"}
      creationTimestamp: "2026-12-30T03:59:31Z"
      labels: {"kiosk.sh/account": "green", "kubernetes.io/metadata.name": "green-app", "pod-security.kubernetes.io/enforce": "restricted", "pod-security.kubernetes.io/warn": "restricted"}
      name: "green-app"
      uid: "d7f0d3c5-d387-44c5-bf65-ac0b7fa475f2"
    spec:
      finalizers: ["kubernetes"]
    status:
      phase: "Active"

- key: config.kiosk.sh/accounts/blue
  object:
    apiVersion: config.kiosk.sh/v1alpha1
    kind: Account
    metadata:
      creationTimestamp: "2026-12-30T03:59:21Z"
      generation: 1
      name: "blue"
      uid: "696804ed-8313-4c00-814e-f39fd3ff69b1"
    spec:
      secrets: {"stores": [{"keyPrefixes": ["blue/"], "name": "company"}]}
      space: {"limit": 2, "namePrefix": "blue-", "templateInstances": [{"spec": {"sync": true, "template": "basics"}}]}
      subjects: [{"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "blue"}]
      webhooks: {"enabled": true}
    status:
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:21Z", "message": "members can use the Account", "observedGeneration": 1, "reason": "Active", "status": "True", "type": "Ready"}]
      ledgerOpened: true
      namespaces: [{"name": "blue-db"}, {"name": "blue-web"}]
      observedGeneration: 1
      quota: {"hard": {"pods": "2"}, "items": [{"hard": {"pods": "2"}, "name": "blue", "namespaces": [{"namespace": "blue-web", "status": {"used": {"pods": "1"}}}], "used": {"pods": "1"}}], "used": {"pods": "1"}}
      spaces: 2

- key: config.kiosk.sh/accounts/green
  object:
    apiVersion: config.kiosk.sh/v1alpha1
    kind: Account
    metadata:
      creationTimestamp: "2026-12-30T03:59:22Z"
      generation: 2
      labels: {"tier": "strict"}
      name: "green"
      uid: "f850d014-6bf6-4e44-9bd0-3c206b13e612"
    spec:
      secrets: {"stores": [{"keyPrefixes": ["green/"], "name": "company"}]}
      space: {"templateInstances": [{"spec": {"template": "settings"}}]}
      subjects: [{"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "green"}]
    status:
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:22Z", "message": "members can use the Account", "observedGeneration": 2, "reason": "Active", "status": "True", "type": "Ready"}]
      ledgerOpened: true
      namespaces: [{"name": "green-app"}]
      observedGeneration: 2
      policies: ["strict"]
      spaces: 1

- key: config.kiosk.sh/accountquotas/blue
  object:
    apiVersion: config.kiosk.sh/v1alpha1
    kind: AccountQuota
    metadata:
      creationTimestamp: "2026-12-30T03:59:22Z"
      generation: 1
      name: "blue"
      uid: "38e00eb6-928d-4996-b3c7-b3e15acab450"
    spec:
      account: "blue"
      quota: {"hard": {"pods": "2"}}
    status:
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:23Z", "message": "the quota binds in all of the Account's Spaces", "observedGeneration": 1, "reason": "Enforced", "status": "True", "type": "Ready"}]
      namespaces: [{"namespace": "blue-db", "status": {"used": {"pods": "0"}}}, {"namespace": "blue-web", "status": {"used": {"pods": "1"}}}]
      observedGeneration: 1
      summary: "pods: 1/2"
      total: {"hard": {"pods": "2"}, "used": {"pods": "1"}}

- key: config.kiosk.sh/templates/basics
  object:
    apiVersion: config.kiosk.sh/v1alpha1
    kind: Template
    metadata:
      creationTimestamp: "2026-12-30T03:59:20Z"
      finalizers: ["orphan"]
      generation: 1
      name: "basics"
      uid: "9bd6e28e-fa84-48a8-9f29-168d97f286ea"
    resources:
      manifests: [{"apiVersion": "v1", "data": {"account": "${account}"}, "kind": "ConfigMap", "metadata": {"name": "team"}}, {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}}]

- key: config.kiosk.sh/templates/settings
  object:
    apiVersion: config.kiosk.sh/v1alpha1
    kind: Template
    metadata:
      creationTimestamp: "2026-12-30T03:59:21Z"
      finalizers: ["orphan"]
      generation: 3
      name: "settings"
      uid: "f3fb2393-8cb8-4e2b-a01a-f5417af4dfd8"
    resources:
      manifests: [{"apiVersion": "v1", "data": {"edition": "third"}, "kind": "ConfigMap", "metadata": {"name": "settings"}}]

- key: config.kiosk.sh/templateinstances/blue-db/basics-mandatory
  object:
    apiVersion: config.kiosk.sh/v1alpha1
    kind: TemplateInstance
    metadata:
      annotations: {"stallage.dev/applied": "2d83c217b187a98fa7b30f97b9c6b0f5", "stallage.dev/mandatory": "basics-mandatory"}
      creationTimestamp: "2026-12-30T03:59:30Z"
      finalizers: ["orphan"]
      generation: 1
      labels: {"stallage.dev/protected": "true"}
      name: "basics-mandatory"
      namespace: "blue-db"
      uid: "cc7d195c-4865-4256-bb27-0f2f48a54aae"
    spec:
      sync: true
      template: "basics"
    status:
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:30Z", "message": "every object is deployed", "observedGeneration": 1, "reason": "Deployed", "status": "True", "type": "Ready"}]
      deployedGeneration: 1
      inventory: [{"apiVersion": "v1", "fields": "fee3ffa7c04aa5d0e8249d84f670470f", "kind": "ConfigMap", "name": "team", "namespace": "blue-db"}, {"apiVersion": "v1", "fields": "cc6dae7a40620ae53f501cde9a1bcba7", "kind": "PersistentVolumeClaim", "name": "data", "namespace": "blue-db"}]
      mandatory: true
      observedAt: "2026-12-30T03:59:30Z"
      observedGeneration: 1
      status: "Deployed"
      templateResourceVersion: "446"

- key: config.kiosk.sh/templateinstances/blue-web/basics-mandatory
  object:
    apiVersion: config.kiosk.sh/v1alpha1
    kind: TemplateInstance
    metadata:
      annotations: {"stallage.dev/applied": "2d83c217b187a98fa7b30f97b9c6b0f5", "stallage.dev/mandatory": "basics-mandatory"}
      creationTimestamp: "2026-12-30T03:59:28Z"
      finalizers: ["orphan"]
      generation: 1
      labels: {"stallage.dev/protected": "true"}
      name: "basics-mandatory"
      namespace: "blue-web"
      uid: "a0831df8-e924-43cf-8acc-346ede2e4d9d"
    spec:
      sync: true
      template: "basics"
    status:
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:29Z", "message": "every object is deployed", "observedGeneration": 1, "reason": "Deployed", "status": "True", "type": "Ready"}]
      deployedGeneration: 1
      inventory: [{"apiVersion": "v1", "fields": "c94da89197c4e22a8a9c962cbfec4211", "kind": "ConfigMap", "name": "team", "namespace": "blue-web"}, {"apiVersion": "v1", "fields": "71390da7373dcc21efce73a9bd657be2", "kind": "PersistentVolumeClaim", "name": "data", "namespace": "blue-web"}]
      mandatory: true
      observedAt: "2026-12-30T03:59:29Z"
      observedGeneration: 1
      status: "Deployed"
      templateResourceVersion: "446"

- key: config.kiosk.sh/templateinstances/blue-web/settings
  object:
    apiVersion: config.kiosk.sh/v1alpha1
    kind: TemplateInstance
    metadata:
      creationTimestamp: "2026-12-30T03:59:35Z"
      finalizers: ["orphan"]
      generation: 1
      name: "settings"
      namespace: "blue-web"
      uid: "f68656c1-9805-45d4-b1f4-4d947f25b0a2"
    spec:
      template: "settings"
    status:
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:36Z", "message": "every object is deployed", "observedGeneration": 1, "reason": "Deployed", "status": "True", "type": "Ready"}]
      deployedGeneration: 1
      inventory: [{"apiVersion": "v1", "fields": "f0e5af7946047ec5efe84bc46950b9f9", "kind": "ConfigMap", "name": "settings", "namespace": "blue-web"}]
      observedAt: "2026-12-30T03:59:36Z"
      observedGeneration: 1
      status: "Deployed"
      templateResourceVersion: "449"

- key: config.kiosk.sh/templateinstances/green-app/settings-mandatory
  object:
    apiVersion: config.kiosk.sh/v1alpha1
    kind: TemplateInstance
    metadata:
      annotations: {"stallage.dev/applied": "45f4f75b862fabcae71394b5f35079cd", "stallage.dev/mandatory": "settings-mandatory"}
      creationTimestamp: "2026-12-30T04:00:42Z"
      finalizers: ["orphan"]
      generation: 1
      labels: {"stallage.dev/protected": "true"}
      name: "settings-mandatory"
      namespace: "green-app"
      uid: "5dec9ee2-0a65-4e79-b9af-2bc9ee66924c"
    spec:
      template: "settings"
    status:
      conditions: [{"lastTransitionTime": "2026-12-30T04:00:42Z", "message": "every object is deployed", "observedGeneration": 1, "reason": "Deployed", "status": "True", "type": "Ready"}]
      deployedGeneration: 1
      inventory: [{"apiVersion": "v1", "fields": "db8393bdaf21f4f68341575b259b3f70", "kind": "ConfigMap", "name": "settings", "namespace": "green-app"}]
      mandatory: true
      observedAt: "2026-12-30T04:00:42Z"
      observedGeneration: 1
      status: "Deployed"
      templateResourceVersion: "567"

- key: stallage.dev/accountpolicies/strict
  object:
    apiVersion: stallage.dev/v1alpha1
    kind: AccountPolicy
    metadata:
      creationTimestamp: "2026-12-30T03:59:23Z"
      generation: 1
      name: "strict"
      uid: "e66c6a03-103c-4ac5-9104-92ab4a648b13"
    spec:
      accountSelector: {"matchLabels": {"tier": "strict"}}
      enforce: {"action": "Deny", "cel": [{"expression": "object.metadata.name != 'forbidden'", "message": "choose another name", "resources": ["configmaps"]}], "podSecurity": "restricted"}
      mutate: [{"annotations": {"team": "${ACCOUNT}"}, "resources": ["configmaps"]}]
    status:
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:26Z", "message": "the policy binds on every replica", "observedGeneration": 1, "reason": "Active", "status": "True", "type": "Ready"}]
      observedGeneration: 1

- key: stallage.dev/spacepolicies/blue-db/owners
  object:
    apiVersion: stallage.dev/v1alpha1
    kind: SpacePolicy
    metadata:
      creationTimestamp: "2026-12-30T03:59:36Z"
      generation: 1
      name: "owners"
      namespace: "blue-db"
      uid: "f6f1a20d-527c-413a-863c-10fcf8a4f2a4"
    spec:
      enforce: {"action": "Deny", "metadata": [{"labels": {"required": ["owner"]}, "resources": ["services"]}]}
    status:
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:38Z", "message": "the policy binds on every replica", "observedGeneration": 1, "reason": "Active", "status": "True", "type": "Ready"}]
      observedGeneration: 1
      violations: 0

- key: stallage.dev/spacewebhooks/blue-web/hook
  object:
    apiVersion: stallage.dev/v1alpha1
    kind: SpaceWebhook
    metadata:
      creationTimestamp: "2026-12-30T03:59:36Z"
      generation: 1
      name: "hook"
      namespace: "blue-web"
      uid: "79b9e2f1-c765-4328-bbac-839759ba9de1"
    spec:
      certificateSecret: "hook-tls"
      reach: "Account"
      serviceAccountName: "default"
      type: "Mutating"
      webhooks: [{"admissionReviewVersions": ["v1"], "clientConfig": {"service": {"name": "hook", "namespace": "blue-web", "path": "/label"}}, "name": "hook.example.com", "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["replicationcontrollers"]}], "sideEffects": "None"}]
    status:
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:38Z", "message": "registered as stallage.blue-web.hook", "observedGeneration": 1, "reason": "Registered", "status": "True", "type": "Ready"}]
      configurationName: "stallage.blue-web.hook"
      observedGeneration: 1

- key: external-secrets.io/clustersecretstores/company
  object:
    apiVersion: external-secrets.io/v1
    kind: ClusterSecretStore
    metadata:
      creationTimestamp: "2026-12-30T03:59:20Z"
      generation: 1
      name: "company"
      uid: "fe84dfb3-2a71-47c2-8423-c6260424cc78"
    spec:
      provider: {"fake": {"data": [{"key": "blue/db", "value": "made-up-blue"}, {"key": "green/db", "value": "made-up-green"}]}}
    status:
      capabilities: "ReadOnly"
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:20Z", "message": "store validated", "observedGeneration": 1, "reason": "Valid", "status": "True", "type": "Ready"}]
      observedGeneration: 1

- key: external-secrets.io/externalsecrets/blue-web/all
  object:
    apiVersion: external-secrets.io/v1
    kind: ExternalSecret
    metadata:
      creationTimestamp: "2026-12-30T03:59:36Z"
      finalizers: ["orphan"]
      generation: 1
      name: "all"
      namespace: "blue-web"
      uid: "d4b07083-9d32-46b3-986c-a069f05e033f"
    spec:
      dataFrom: [{"find": {"path": "blue/"}}]
      refreshInterval: "1h0m0s"
      secretStoreRef: {"kind": "ClusterSecretStore", "name": "company"}
    status:
      binding: {"name": "all"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:36Z", "message": "secret synced", "observedGeneration": 1, "reason": "SecretSynced", "status": "True", "type": "Ready"}]
      observedGeneration: 1
      refreshTime: "2026-12-30T03:59:36Z"
      syncedResourceVersion: "1-95cb9b4f84ceff132cc7a875d8c192bf"

- key: external-secrets.io/externalsecrets/green-app/db
  object:
    apiVersion: external-secrets.io/v1
    kind: ExternalSecret
    metadata:
      creationTimestamp: "2026-12-30T03:59:36Z"
      finalizers: ["orphan"]
      generation: 1
      name: "db"
      namespace: "green-app"
      uid: "3102e1e2-726d-4e70-aa93-a2b292887a00"
    spec:
      data: [{"remoteRef": {"key": "green/db"}, "secretKey": "password"}]
      refreshInterval: "1h0m0s"
      secretStoreRef: {"kind": "ClusterSecretStore", "name": "company"}
    status:
      binding: {"name": "db"}
      conditions: [{"lastTransitionTime": "2026-12-30T03:59:36Z", "message": "secret synced", "observedGeneration": 1, "reason": "SecretSynced", "status": "True", "type": "Ready"}]
      observedGeneration: 1
      refreshTime: "2026-12-30T03:59:36Z"
      syncedResourceVersion: "1-95cb9b4f84ceff132cc7a875d8c192bf"

- key: rolebindings/blue-db/stallage:members:admin
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata:
      creationTimestamp: "2026-12-30T03:59:30Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/protected": "true"}
      name: "stallage:members:admin"
      namespace: "blue-db"
      ownerReferences: [{"apiVersion": "config.kiosk.sh/v1alpha1", "kind": "Account", "name": "blue", "uid": "696804ed-8313-4c00-814e-f39fd3ff69b1"}]
      uid: "4a5baa40-37c0-4832-bec3-57dc81071789"
    roleRef:
      apiGroup: "rbac.authorization.k8s.io"
      kind: "ClusterRole"
      name: "admin"
    subjects:
    - {"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "blue"}

- key: rolebindings/blue-web/guest
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata:
      creationTimestamp: "2026-12-30T03:59:38Z"
      name: "guest"
      namespace: "blue-web"
      uid: "38c7529c-eb52-4729-a9af-31c8b38c1f39"
    roleRef:
      apiGroup: "rbac.authorization.k8s.io"
      kind: "ClusterRole"
      name: "view"
    subjects:
    - {"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "guest"}

- key: rolebindings/blue-web/stallage:members:admin
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata:
      creationTimestamp: "2026-12-30T03:59:29Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/protected": "true"}
      name: "stallage:members:admin"
      namespace: "blue-web"
      ownerReferences: [{"apiVersion": "config.kiosk.sh/v1alpha1", "kind": "Account", "name": "blue", "uid": "696804ed-8313-4c00-814e-f39fd3ff69b1"}]
      uid: "bcd7a38a-6b57-4d83-87ee-0ac9d8c955d1"
    roleRef:
      apiGroup: "rbac.authorization.k8s.io"
      kind: "ClusterRole"
      name: "admin"
    subjects:
    - {"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "blue"}

- key: rolebindings/green-app/stallage:members:admin
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata:
      creationTimestamp: "2026-12-30T03:59:31Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/protected": "true"}
      name: "stallage:members:admin"
      namespace: "green-app"
      ownerReferences: [{"apiVersion": "config.kiosk.sh/v1alpha1", "kind": "Account", "name": "green", "uid": "f850d014-6bf6-4e44-9bd0-3c206b13e612"}]
      uid: "07102ae9-1538-4c7c-bb02-d33b82660c28"
    roleRef:
      apiGroup: "rbac.authorization.k8s.io"
      kind: "ClusterRole"
      name: "admin"
    subjects:
    - {"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "green"}

- key: configmaps/blue-db/team
  object:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      annotations: {"stallage.dev/applied": "5feffe57ee338e91d3c1a6ccefe6cbc8", "stallage.dev/instance": "blue-db/basics-mandatory", "stallage.dev/template": "basics"}
      creationTimestamp: "2026-12-30T03:59:30Z"
      labels: {"stallage.dev/protected": "true", "stallage.dev/templated": "true"}
      name: "team"
      namespace: "blue-db"
      ownerReferences: [{"apiVersion": "config.kiosk.sh/v1alpha1", "blockOwnerDeletion": true, "controller": true, "kind": "TemplateInstance", "name": "basics-mandatory", "uid": "cc7d195c-4865-4256-bb27-0f2f48a54aae"}]
      uid: "5e3ba455-929c-4b76-bf92-98bea046f402"
    data:
      account: "blue"

- key: configmaps/blue-web/settings
  object:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      annotations: {"stallage.dev/applied": "9755ca23eb1148c292a6badba5f6f78a", "stallage.dev/instance": "blue-web/settings", "stallage.dev/template": "settings"}
      creationTimestamp: "2026-12-30T03:59:36Z"
      labels: {"stallage.dev/templated": "true"}
      name: "settings"
      namespace: "blue-web"
      ownerReferences: [{"apiVersion": "config.kiosk.sh/v1alpha1", "blockOwnerDeletion": true, "controller": true, "kind": "TemplateInstance", "name": "settings", "uid": "f68656c1-9805-45d4-b1f4-4d947f25b0a2"}]
      uid: "09041cab-602e-428d-9f46-f98daf87fae3"
    data:
      edition: "first"

- key: configmaps/blue-web/team
  object:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      annotations: {"stallage.dev/applied": "c165d82f9b6eb3465353e52d74eeffa7", "stallage.dev/instance": "blue-web/basics-mandatory", "stallage.dev/template": "basics"}
      creationTimestamp: "2026-12-30T03:59:29Z"
      labels: {"stallage.dev/protected": "true", "stallage.dev/templated": "true"}
      name: "team"
      namespace: "blue-web"
      ownerReferences: [{"apiVersion": "config.kiosk.sh/v1alpha1", "blockOwnerDeletion": true, "controller": true, "kind": "TemplateInstance", "name": "basics-mandatory", "uid": "a0831df8-e924-43cf-8acc-346ede2e4d9d"}]
      uid: "e82f3054-f88d-41a0-a46f-59fcbd2a7d67"
    data:
      account: "blue"

- key: configmaps/green-app/settings
  object:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      annotations: {"stallage.dev/applied": "18730bac774b6d0ae1308778bfa5721f", "stallage.dev/instance": "green-app/settings-mandatory", "stallage.dev/template": "settings", "team": "green"}
      creationTimestamp: "2026-12-30T04:00:42Z"
      labels: {"stallage.dev/protected": "true", "stallage.dev/templated": "true"}
      name: "settings"
      namespace: "green-app"
      ownerReferences: [{"apiVersion": "config.kiosk.sh/v1alpha1", "blockOwnerDeletion": true, "controller": true, "kind": "TemplateInstance", "name": "settings-mandatory", "uid": "5dec9ee2-0a65-4e79-b9af-2bc9ee66924c"}]
      uid: "8a52609d-3873-4233-8489-85c77e4b0954"
    data:
      edition: "second"

- key: persistentvolumeclaims/blue-db/data
  object:
    apiVersion: v1
    kind: PersistentVolumeClaim
    metadata:
      annotations: {"stallage.dev/applied": "f659a59bf9a56d2d150f02d27b96d968", "stallage.dev/instance": "blue-db/basics-mandatory", "stallage.dev/template": "basics"}
      creationTimestamp: "2026-12-30T03:59:30Z"
      finalizers: ["kubernetes.io/pvc-protection"]
      labels: {"stallage.dev/protected": "true", "stallage.dev/templated": "true"}
      name: "data"
      namespace: "blue-db"
      ownerReferences: [{"apiVersion": "config.kiosk.sh/v1alpha1", "blockOwnerDeletion": true, "controller": true, "kind": "TemplateInstance", "name": "basics-mandatory", "uid": "cc7d195c-4865-4256-bb27-0f2f48a54aae"}]
      uid: "6cca1cac-6d31-4d7c-a90d-37e1180ad7f8"
    spec:
      accessModes: ["ReadWriteOnce"]
      resources: {"requests": {"storage": "1Gi"}}
      volumeMode: "Filesystem"
    status:
      phase: "Pending"

- key: persistentvolumeclaims/blue-web/data
  object:
    apiVersion: v1
    kind: PersistentVolumeClaim
    metadata:
      annotations: {"stallage.dev/applied": "14b901d196b73033f2b913f7d5a49e47", "stallage.dev/instance": "blue-web/basics-mandatory", "stallage.dev/template": "basics"}
      creationTimestamp: "2026-12-30T03:59:29Z"
      finalizers: ["kubernetes.io/pvc-protection"]
      labels: {"stallage.dev/protected": "true", "stallage.dev/templated": "true"}
      name: "data"
      namespace: "blue-web"
      ownerReferences: [{"apiVersion": "config.kiosk.sh/v1alpha1", "blockOwnerDeletion": true, "controller": true, "kind": "TemplateInstance", "name": "basics-mandatory", "uid": "a0831df8-e924-43cf-8acc-346ede2e4d9d"}]
      uid: "a6751dce-d274-4529-b609-7bf3a11342fb"
    spec:
      accessModes: ["ReadWriteOnce"]
      resources: {"requests": {"storage": "1Gi"}}
      volumeMode: "Filesystem"
    status:
      phase: "Pending"

- key: secrets/blue-web/all
  object:
    apiVersion: v1
    kind: Secret
    metadata:
      annotations: {"secrets.stallage.dev/5cf7504d9781301d83347546cdabc01a": "{\"by\":\"all\",\"digest\":\"f7fdda2654d1506441f6ddff0870a722\",\"exclusive\":true,\"keys\":[\"blue_db\"],\"owner\":\"d4b07083-9d32-46b3-986c-a069f05e033f\",\"reach\":{\"fence\":\"45f695a358b7f071951a8ac1f369379c\",\"found\":1,\"generation\":1}}"}
      creationTimestamp: "2026-12-30T03:59:36Z"
      labels: {"reconcile.external-secrets.io/managed": "true"}
      name: "all"
      namespace: "blue-web"
      ownerReferences: [{"apiVersion": "external-secrets.io/v1", "blockOwnerDeletion": true, "controller": true, "kind": "ExternalSecret", "name": "all", "uid": "d4b07083-9d32-46b3-986c-a069f05e033f"}]
      uid: "705c88ba-d3f3-49b6-b744-66acfd65f9ba"
    data:
      "blue_db": "bWFkZS11cC1ibHVl"
    type: "Opaque"

- key: secrets/green-app/db
  object:
    apiVersion: v1
    kind: Secret
    metadata:
      annotations: {"secrets.stallage.dev/41a21b0d157a935f20927c113a08a883": "{\"by\":\"db\",\"digest\":\"3301bdcfde1d9aec08b0f408c0d66c84\",\"exclusive\":true,\"keys\":[\"password\"],\"owner\":\"3102e1e2-726d-4e70-aa93-a2b292887a00\"}"}
      creationTimestamp: "2026-12-30T03:59:36Z"
      labels: {"reconcile.external-secrets.io/managed": "true"}
      name: "db"
      namespace: "green-app"
      ownerReferences: [{"apiVersion": "external-secrets.io/v1", "blockOwnerDeletion": true, "controller": true, "kind": "ExternalSecret", "name": "db", "uid": "3102e1e2-726d-4e70-aa93-a2b292887a00"}]
      uid: "76b6d6b9-75d2-49ec-8d3b-9d0fde5e4506"
    data:
      password: "bWFkZS11cC1ncmVlbg=="
    type: "Opaque"

- key: pods/blue-web/web
  object:
    apiVersion: v1
    kind: Pod
    metadata:
      creationTimestamp: "2026-12-30T03:59:36Z"
      generation: 1
      name: "web"
      namespace: "blue-web"
      uid: "d0ddf4ae-e2d5-4ef5-8999-38e93fd7a900"
    spec:
      automountServiceAccountToken: false
      containers: [{"image": "registry.example.com/app:1", "imagePullPolicy": "IfNotPresent", "name": "app", "resources": {}, "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File"}]
      dnsPolicy: "ClusterFirst"
      enableServiceLinks: true
      preemptionPolicy: "PreemptLowerPriority"
      priority: 0
      restartPolicy: "Always"
      schedulerName: "default-scheduler"
      securityContext: {}
      serviceAccount: "default"
      serviceAccountName: "default"
      terminationGracePeriodSeconds: 30
      tolerations: [{"effect": "NoExecute", "key": "node.kubernetes.io/not-ready", "operator": "Exists", "tolerationSeconds": 300}, {"effect": "NoExecute", "key": "node.kubernetes.io/unreachable", "operator": "Exists", "tolerationSeconds": 300}]
    status:
      phase: "Pending"
      qosClass: "BestEffort"

- key: configmaps/stallage-system/ledger-blue
  object:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      creationTimestamp: "2026-12-30T03:59:22Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/ledger": ""}
      name: "ledger-blue"
      namespace: "stallage-system"
      uid: "2be5b5e3-839d-4a5b-bcb6-571f48059a2e"
    data:
      "ledger.v1.json": "{\"accountUid\":\"696804ed-8313-4c00-814e-f39fd3ff69b1\",\"epoch\":375,\"limits\":{\"quota/blue\":{\"hard\":{\"pods\":\"2\"},\"used\":{\"pods\":\"1\"}},\"spaces\":{\"hard\":{\"spaces\":\"2\"},\"used\":{\"spaces\":\"2\"}}},\"reservations\":[],\"marks\":{\"namespaces\":504,\"pods\":538}}"

- key: configmaps/stallage-system/ledger-green
  object:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      creationTimestamp: "2026-12-30T03:59:22Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/ledger": ""}
      name: "ledger-green"
      namespace: "stallage-system"
      uid: "227dace9-047b-417b-a237-edaf1b9f1a83"
    data:
      "ledger.v1.json": "{\"accountUid\":\"f850d014-6bf6-4e44-9bd0-3c206b13e612\",\"epoch\":0,\"limits\":{},\"reservations\":[],\"marks\":{}}"

- key: secrets/stallage-system/instance-b5e6023d2e0647c9e74d853d20743181
  object:
    apiVersion: v1
    kind: Secret
    metadata:
      annotations: {"stallage.dev/instance": "green-app/settings-mandatory"}
      creationTimestamp: "2026-12-30T04:00:42Z"
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "instance-b5e6023d2e0647c9e74d853d20743181"
      namespace: "stallage-system"
      ownerReferences: [{"apiVersion": "v1", "kind": "Namespace", "name": "green-app", "uid": "d7f0d3c5-d387-44c5-bf65-ac0b7fa475f2"}]
      uid: "9ea4701c-2e22-4053-ba23-ee54503b767c"
      managedFields: [{"apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:data": {"f:snapshot.json.gz": {}}, "f:metadata": {"f:annotations": {"f:stallage.dev/instance": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}, "f:ownerReferences": {"k:{\"uid\":\"d7f0d3c5-d387-44c5-bf65-ac0b7fa475f2\"}": {}}}, "f:type": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T04:00:42Z"}]
    data:
      "snapshot.json.gz": "H4sIAAAAAAAA/0WPsW7FIAxF/8VzIhESoGTt3I5dnjo4YCLUhqDgdon495I+Pb3J1tG5vvIJMRXG5AjmGyhPzhLJXqBW/UTG9ovF0MvlwlpbOTnohs+upfIPF5hBmCCFEMabcQhKYnjRoxqVR2HDNCwEHTBt+RuZPugocU8tpLRp/KDk6YhphfmEDVMMVK6btxMwx6f9OzTZI+PlkY98x4XcnjzUDr5imzO87inE9Q1z0zdifEQSbvTvM7eyArW2B9yeI11lbWc8VuL3ppWM7k5r/QPVqwW/GwEAAA=="
    type: "stallage.dev/snapshot"

- key: clusterroles/kiosk-edit
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "68526da56836499512b02ae8122aa0b6", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "kiosk-edit"
      uid: "c80e5a6d-0621-4ca6-a47b-60d58d9382ad"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": ["tenancy.kiosk.sh"], "resources": ["spaces"], "verbs": ["create", "update", "patch", "delete"]}

- key: clusterroles/kiosk-namespace-delete
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "1224d929b24f23a43ed36d5ed36aea98", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "rbac.kiosk.sh/aggregate-to-space-admin": "true"}
      name: "kiosk-namespace-delete"
      uid: "0c03ca7a-6c80-4a24-a401-80cf10359a79"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:rbac.kiosk.sh/aggregate-to-space-admin": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["delete"]}

- key: clusterroles/kiosk-space-admin
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "a18e4faa994f7645a400794870c08425", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "kiosk-space-admin"
      uid: "72080393-d156-4c65-bc6e-9daf2c27684b"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:aggregationRule": {"f:clusterRoleSelectors": {}}, "f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    aggregationRule:
      clusterRoleSelectors: [{"matchLabels": {"rbac.authorization.k8s.io/aggregate-to-admin": "true"}}, {"matchLabels": {"rbac.kiosk.sh/aggregate-to-space-admin": "true"}}]

- key: clusterroles/stallage-instance-edit
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "7dc2a4a7b535b3c969eea9276de31cf4", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-instance-edit"
      uid: "003472ac-e76a-4e6c-a40a-d6ccb3e2ede0"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": ["config.kiosk.sh"], "resources": ["templateinstances"], "verbs": ["get", "list", "watch", "create", "update", "patch", "delete"]}

- key: clusterroles/stallage-instance-view
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "e3544bcff6e1abe79861f40c3180c96e", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-instance-view"
      uid: "5286a4a5-4e07-4928-86c9-1a1d46a99388"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": ["config.kiosk.sh"], "resources": ["templateinstances"], "verbs": ["get", "list", "watch"]}

- key: clusterroles/stallage-template-view
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "a865bd0c9add3b7d33147d5df2ab0e94", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-template-view"
      uid: "cfd7313d-c84a-4c10-8a8a-2fca380d10d5"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": ["config.kiosk.sh"], "resources": ["templates"], "verbs": ["get", "list", "watch"]}

- key: clusterroles/stallage:policy:strict
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "1fa7b84f80b28eee6a159880d8377035", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:59:25Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/set": "stallage-policy-readers"}
      name: "stallage:policy:strict"
      uid: "f54f12a5-db84-4918-a442-bbe2f01192dc"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:stallage.dev/set": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:59:25Z"}]
    rules:
    - {"apiGroups": ["stallage.dev"], "resourceNames": ["strict"], "resources": ["accountpolicies"], "verbs": ["get", "list", "watch"]}

- key: clusterroles/stallage:secrets-edit
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "d885e7867c50ff18f512e73b968a6613", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "rbac.authorization.k8s.io/aggregate-to-admin": "true", "rbac.authorization.k8s.io/aggregate-to-edit": "true"}
      name: "stallage:secrets-edit"
      uid: "13689371-e452-4b25-b8f4-afe3339b4e2e"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:rbac.authorization.k8s.io/aggregate-to-admin": {}, "f:rbac.authorization.k8s.io/aggregate-to-edit": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": ["external-secrets.io"], "resources": ["externalsecrets", "secretstores"], "verbs": ["create", "update", "patch", "delete", "deletecollection"]}

- key: clusterroles/stallage:secrets-view
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "162bf6ff5aa11e4276b18255b1abff83", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "rbac.authorization.k8s.io/aggregate-to-admin": "true", "rbac.authorization.k8s.io/aggregate-to-edit": "true", "rbac.authorization.k8s.io/aggregate-to-view": "true"}
      name: "stallage:secrets-view"
      uid: "36d0092a-e590-43fe-978e-cd8b804fd1d8"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:rbac.authorization.k8s.io/aggregate-to-admin": {}, "f:rbac.authorization.k8s.io/aggregate-to-edit": {}, "f:rbac.authorization.k8s.io/aggregate-to-view": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": ["external-secrets.io"], "resources": ["externalsecrets", "secretstores"], "verbs": ["get", "list", "watch"]}

- key: clusterroles/stallage:spacepolicies:admin
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "9e28be49fbd128d145b76caf108431f0", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "rbac.authorization.k8s.io/aggregate-to-admin": "true"}
      name: "stallage:spacepolicies:admin"
      uid: "ec0b77eb-a828-4ba0-9a05-f44eeb68f74b"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:rbac.authorization.k8s.io/aggregate-to-admin": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": ["stallage.dev"], "resources": ["spacepolicies"], "verbs": ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"]}

- key: clusterroles/stallage:spacepolicies:view
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "697d9494fe29834280b9b354c559b431", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "rbac.authorization.k8s.io/aggregate-to-view": "true"}
      name: "stallage:spacepolicies:view"
      uid: "ff03ca3a-2c44-47ac-ae2e-cffd5f0f9495"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:rbac.authorization.k8s.io/aggregate-to-view": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": ["stallage.dev"], "resources": ["spacepolicies"], "verbs": ["get", "list", "watch"]}

- key: clusterroles/stallage:viewer
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "6a33a10a19ecbb1eb540dcf005d6d6fb", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage:viewer"
      uid: "93f711fd-62d3-40a6-8781-4e4e93f4c6dd"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": ["tenancy.kiosk.sh"], "resources": ["accounts", "spaces"], "verbs": ["get", "list", "watch"]}

- key: clusterroles/stallage:webhook-editor
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "524fd965755f503cf588751def78558e", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "rbac.authorization.k8s.io/aggregate-to-admin": "true"}
      name: "stallage:webhook-editor"
      uid: "e5924720-671b-43c5-b3ab-189168f24519"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:rbac.authorization.k8s.io/aggregate-to-admin": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": ["stallage.dev"], "resources": ["spacewebhooks"], "verbs": ["create", "update", "patch", "delete", "deletecollection"]}

- key: clusterroles/stallage:webhook-viewer
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "1056188bc360ccfc66ecc5a7ae8580f8", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "rbac.authorization.k8s.io/aggregate-to-view": "true"}
      name: "stallage:webhook-viewer"
      uid: "ed93e4ba-4e86-4c63-8b3e-9b796a1a2215"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:rbac.authorization.k8s.io/aggregate-to-view": {}}}, "f:rules": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    rules:
    - {"apiGroups": ["stallage.dev"], "resources": ["spacewebhooks"], "verbs": ["get", "list", "watch"]}

- key: clusterroles/stallage:webhook:blue-web:hook
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      annotations: {"stallage.dev/digest": "d05a187fa1e3f7295f938b84b61f2f6e", "stallage.dev/release": "0.1.0", "stallage.dev/space-webhook": "blue-web/hook"}
      creationTimestamp: "2026-12-30T03:59:38Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/for-space-webhook": ""}
      name: "stallage:webhook:blue-web:hook"
      uid: "f0eb7aee-2f10-4d36-9ce0-dd17feec9a54"
    rules:
    - {"apiGroups": ["admissionregistration.k8s.io"], "resourceNames": ["stallage.blue-web.hook"], "resources": ["mutatingwebhookconfigurations"], "verbs": ["get", "list", "watch"]}

- key: clusterrolebindings/stallage:policy:strict
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata:
      annotations: {"stallage.dev/digest": "fa5816cea02339779591f3edde922afd", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:59:25Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/set": "stallage-policy-readers"}
      name: "stallage:policy:strict"
      uid: "974cba51-5ff1-4cfa-8794-68015e35da79"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:stallage.dev/set": {}}}, "f:roleRef": {}, "f:subjects": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:59:25Z"}]
    roleRef:
      apiGroup: "rbac.authorization.k8s.io"
      kind: "ClusterRole"
      name: "stallage:policy:strict"
    subjects:
    - {"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "green"}

- key: clusterrolebindings/stallage:viewer
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata:
      annotations: {"stallage.dev/digest": "5b475e8e52a5ece2ecbc7b7d38afc869", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage:viewer"
      uid: "64f5b5ac-db73-4557-a878-73c94eabae52"
      managedFields: [{"apiVersion": "rbac.authorization.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:roleRef": {}, "f:subjects": {}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    roleRef:
      apiGroup: "rbac.authorization.k8s.io"
      kind: "ClusterRole"
      name: "stallage:viewer"
    subjects:
    - {"apiGroup": "rbac.authorization.k8s.io", "kind": "Group", "name": "system:authenticated"}

- key: clusterrolebindings/stallage:webhook:blue-web:hook
  object:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata:
      annotations: {"stallage.dev/digest": "675d86a22a75b9423bde47b6ca6b6748", "stallage.dev/release": "0.1.0", "stallage.dev/space-webhook": "blue-web/hook"}
      creationTimestamp: "2026-12-30T03:59:38Z"
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/for-space-webhook": ""}
      name: "stallage:webhook:blue-web:hook"
      uid: "b9045d88-2f28-4e3d-9f79-569e64e536c6"
    roleRef:
      apiGroup: "rbac.authorization.k8s.io"
      kind: "ClusterRole"
      name: "stallage:webhook:blue-web:hook"
    subjects:
    - {"kind": "ServiceAccount", "name": "default", "namespace": "blue-web"}

- key: prioritylevelconfigurations/stallage
  object:
    apiVersion: flowcontrol.apiserver.k8s.io/v1
    kind: PriorityLevelConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "d8c1b48a80557966ad9029ad2f5519eb", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:01Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage"
      uid: "ed20ddea-ed9c-4680-b4ab-db9e4e65c725"
      managedFields: [{"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:limited": {"f:lendablePercent": {}, "f:limitResponse": {"f:queuing": {"f:handSize": {}, "f:queueLengthLimit": {}, "f:queues": {}}, "f:type": {}}, "f:nominalConcurrencyShares": {}}, "f:type": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:01Z"}]
    spec:
      limited: {"lendablePercent": 0, "limitResponse": {"queuing": {"handSize": 4, "queueLengthLimit": 250, "queues": 16}, "type": "Queue"}, "nominalConcurrencyShares": 40}
      type: "Limited"
    status: {}

- key: flowschemas/stallage
  object:
    apiVersion: flowcontrol.apiserver.k8s.io/v1
    kind: FlowSchema
    metadata:
      annotations: {"stallage.dev/digest": "57c06f28198e4ac036d8f706bb432fb7", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:01Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage"
      uid: "83522667-e1bc-4661-8257-d923fc9817bf"
      managedFields: [{"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:distinguisherMethod": {"f:type": {}}, "f:matchingPrecedence": {}, "f:priorityLevelConfiguration": {"f:name": {}}, "f:rules": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:01Z"}]
    spec:
      distinguisherMethod: {"type": "ByNamespace"}
      matchingPrecedence: 700
      priorityLevelConfiguration: {"name": "stallage"}
      rules: [{"nonResourceRules": [{"nonResourceURLs": ["*"], "verbs": ["*"]}], "resourceRules": [{"apiGroups": ["*"], "clusterScope": true, "namespaces": ["*"], "resources": ["*"], "verbs": ["*"]}], "subjects": [{"kind": "User", "user": {"name": "system:serviceaccount:stallage-system:stallage"}}]}]

- key: validatingadmissionpolicies/stallage-instance-status
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata:
      annotations: {"stallage.dev/digest": "d20f2b6a8abf8ea8e36c49da410859b8", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-instance-status"
      uid: "5bca5836-5a0e-4046-8aea-57115a29d9e9"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:matchConditions": {"k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:matchConstraints": {}, "f:validations": {}, "f:variables": {"k:{\"name\":\"clusterWide\"}": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      failurePolicy: "Fail"
      matchConditions: [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}]
      matchConstraints: {"matchPolicy": "Equivalent", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "Exists"}, {"key": "kiosk.sh/account", "operator": "NotIn", "values": [""]}]}, "objectSelector": {}, "resourceRules": [{"apiGroups": ["config.kiosk.sh"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["templateinstances/status"], "scope": "Namespaced"}]}
      validations: [{"expression": "variables.clusterWide", "message": "the status of a TemplateInstance is managed for the Account: change its spec instead", "reason": "Forbidden"}]
      variables: [{"expression": "{'CREATE': ['create'], 'CONNECT': ['create'], 'UPDATE': ['update', 'patch'], 'DELETE': ['delete', 'deletecollection']}[request.operation].exists(verb, authorizer.group(request.resource.group).resource(request.resource.resource).subresource(request.?subResource.orValue('')).check(verb).allowed())", "name": "clusterWide"}]

- key: validatingadmissionpolicies/stallage-namespaces
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata:
      annotations: {"stallage.dev/digest": "6b74ef7dd7cc8229a5c60cbea21d94bf", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:01Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-namespaces"
      uid: "513856a4-678e-400f-8ffe-ad11575ce902"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:matchConditions": {"k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:matchConstraints": {}, "f:validations": {}, "f:variables": {"k:{\"name\":\"clusterWide\"}": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:01Z"}]
    spec:
      failurePolicy: "Fail"
      matchConditions: [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}]
      matchConstraints: {"matchPolicy": "Equivalent", "namespaceSelector": {}, "objectSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "Exists"}]}, "resourceRules": [{"apiGroups": [""], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["namespaces", "namespaces/status", "namespaces/finalize"], "scope": "*"}]}
      validations: [{"expression": "(object.metadata.?labels == oldObject.metadata.?labels && object.metadata.?annotations == oldObject.metadata.?annotations && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences && object.metadata.?finalizers == oldObject.metadata.?finalizers && object.?spec.?finalizers == oldObject.?spec.?finalizers) || variables.clusterWide", "message": "labels and annotations of a Space are changed through the Space: kubectl edit space NAME. Its finalizers and owners are for administrators", "reason": "Forbidden"}]
      variables: [{"expression": "{'CREATE': ['create'], 'CONNECT': ['create'], 'UPDATE': ['update', 'patch'], 'DELETE': ['delete', 'deletecollection']}[request.operation].exists(verb, authorizer.group(request.resource.group).resource(request.resource.resource).subresource(request.?subResource.orValue('')).check(verb).allowed())", "name": "clusterWide"}]

- key: validatingadmissionpolicies/stallage-objects
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata:
      annotations: {"stallage.dev/digest": "6fdf8393e27c96d0de539d601a3d996b", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:01Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-objects"
      uid: "d12d5eac-ad34-45ca-b348-280bce6235fa"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:matchConditions": {"k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:matchConstraints": {}, "f:validations": {}, "f:variables": {"k:{\"name\":\"clusterWide\"}": {}, "k:{\"name\":\"harmless\"}": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:01Z"}]
    spec:
      failurePolicy: "Fail"
      matchConditions: [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}]
      matchConstraints: {"matchPolicy": "Equivalent", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "Exists"}, {"key": "kiosk.sh/account", "operator": "NotIn", "values": [""]}]}, "objectSelector": {"matchExpressions": [{"key": "stallage.dev/protected", "operator": "Exists"}]}, "resourceRules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE", "DELETE"], "resources": ["*/*"], "scope": "Namespaced"}]}
      validations: [{"expression": "variables.harmless || variables.clusterWide", "message": "this object is managed for the Account: ask an administrator to change the Account or its Template", "reason": "Forbidden"}]
      variables: [{"expression": "{'CREATE': ['create'], 'CONNECT': ['create'], 'UPDATE': ['update', 'patch'], 'DELETE': ['delete', 'deletecollection']}[request.operation].exists(verb, authorizer.group(request.resource.group).resource(request.resource.resource).subresource(request.?subResource.orValue('')).check(verb).allowed())", "name": "clusterWide"}, {"expression": "request.operation == 'UPDATE' && object.metadata.?labels == oldObject.metadata.?labels && object.metadata.?annotations == oldObject.metadata.?annotations && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences && (request.?subResource.orValue('') == 'status' || has(oldObject.metadata.deletionTimestamp))", "name": "harmless"}]

- key: validatingadmissionpolicies/stallage-pod-templates
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata:
      annotations: {"stallage.dev/digest": "9746e699339302a443f80a2522bde76d", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:01Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-pod-templates"
      uid: "cfc3ab2a-c6dc-400c-8b23-d90b6b257aa9"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:matchConditions": {"k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:matchConstraints": {}, "f:validations": {}, "f:variables": {"k:{\"name\":\"clusterWide\"}": {}, "k:{\"name\":\"protects\"}": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:01Z"}]
    spec:
      failurePolicy: "Fail"
      matchConditions: [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}]
      matchConstraints: {"matchPolicy": "Equivalent", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "Exists"}, {"key": "kiosk.sh/account", "operator": "NotIn", "values": [""]}]}, "objectSelector": {}, "resourceRules": [{"apiGroups": ["", "apps", "batch"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["replicationcontrollers", "deployments", "replicasets", "statefulsets", "daemonsets", "jobs", "cronjobs"], "scope": "Namespaced"}]}
      validations: [{"expression": "!variables.protects || variables.clusterWide", "message": "the label stallage.dev/protected is for administrators: remove it from the template", "reason": "Forbidden"}]
      variables: [{"expression": "{'CREATE': ['create'], 'CONNECT': ['create'], 'UPDATE': ['update', 'patch'], 'DELETE': ['delete', 'deletecollection']}[request.operation].exists(verb, authorizer.group(request.resource.group).resource(request.resource.resource).subresource(request.?subResource.orValue('')).check(verb).allowed())", "name": "clusterWide"}, {"expression": "([dyn(object).spec.?template, dyn(object).spec.?jobTemplate.?spec.?template] + dyn(object).spec.?volumeClaimTemplates.orValue([]).map(claim, optional.of(claim))).exists(template, template.?metadata.?labels[?'stallage.dev/protected'].hasValue())", "name": "protects"}]

- key: validatingadmissionpolicies/stallage-policy-cel-probe
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata:
      annotations: {"stallage.dev/digest": "59ac0784f92df52a5151150b007c4ad3", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:59:26Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/set": "stallage-policy-cel"}
      name: "stallage-policy-cel-probe"
      uid: "38f666c2-6217-45ec-b1f5-78d2b331d68c"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:stallage.dev/set": {}}}, "f:spec": {"f:matchConstraints": {}, "f:validations": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:59:26Z"}]
    spec:
      failurePolicy: "Fail"
      matchConstraints: {"matchPolicy": "Equivalent", "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "stallage-system"}}, "objectSelector": {"matchLabels": {"stallage.dev/probe": "998544a0ac382a0ac851e7d5937059ee"}}, "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"], "scope": "*"}]}
      validations: [{"expression": "false", "message": "the probe reached its rule"}]

- key: validatingadmissionpolicies/stallage-policy.strict.0
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata:
      annotations: {"stallage.dev/digest": "874ce27923513780f183347ffec19381", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:59:25Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/set": "stallage-policy-cel"}
      name: "stallage-policy.strict.0"
      uid: "853c2653-6b0a-4220-9e68-9d231eb90a31"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:stallage.dev/set": {}}}, "f:spec": {"f:matchConditions": {"k:{\"name\":\"relevant\"}": {".": {}, "f:expression": {}, "f:name": {}}, "k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:matchConstraints": {}, "f:validations": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:59:25Z"}]
    spec:
      failurePolicy: "Fail"
      matchConditions: [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}, {"expression": "oldObject == null || object.metadata.?labels != oldObject.metadata.?labels || object.metadata.?annotations != oldObject.metadata.?annotations || !(request.?subResource.orValue('') == 'status' || (object.metadata.?finalizers != oldObject.metadata.?finalizers && object.?spec.hasValue() && object.?spec == oldObject.?spec))", "name": "relevant"}]
      matchConstraints: {"matchPolicy": "Equivalent", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "In", "values": ["green"]}]}, "objectSelector": {}, "resourceRules": [{"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["configmaps", "configmaps/status"], "scope": "Namespaced"}]}
      validations: [{"expression": "(\nobject.metadata.name != 'forbidden'\n) || (oldObject != null && [oldObject].exists(object, !(\nobject.metadata.name != 'forbidden'\n)))", "message": "AccountPolicy strict: choose another name", "reason": "Forbidden"}]

- key: validatingadmissionpolicies/stallage-probe
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata:
      annotations: {"stallage.dev/digest": "37d0d1936b65e66922f08e08dd450545", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-probe"
      uid: "de5449f8-ba32-4936-8de7-dfa542af75b4"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:matchConstraints": {}, "f:validations": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      failurePolicy: "Fail"
      matchConstraints: {"matchPolicy": "Equivalent", "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "stallage-system"}}, "objectSelector": {"matchLabels": {"stallage.dev/probe": "f34334ae593474b4e803c98861b820db"}}, "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"], "scope": "*"}]}
      validations: [{"expression": "false", "message": "the probe reached its rule"}]

- key: validatingadmissionpolicies/stallage-scale
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata:
      annotations: {"stallage.dev/digest": "f33fbc8d227d803f6022399cec53c2c0", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-scale"
      uid: "76cf941b-ccd5-46e6-9644-ef21a2e3c77d"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:matchConditions": {"k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:matchConstraints": {}, "f:validations": {}, "f:variables": {"k:{\"name\":\"clusterWide\"}": {}, "k:{\"name\":\"listed\"}": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      failurePolicy: "Fail"
      matchConditions: [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}]
      matchConstraints: {"matchPolicy": "Equivalent", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "Exists"}, {"key": "kiosk.sh/account", "operator": "NotIn", "values": [""]}]}, "objectSelector": {}, "resourceRules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["*/scale"], "scope": "Namespaced"}]}
      validations: [{"expression": "!variables.listed || variables.clusterWide", "message": "this workload is managed for the Account: ask an administrator to change its Template", "reason": "Forbidden"}]
      variables: [{"expression": "{'CREATE': ['create'], 'CONNECT': ['create'], 'UPDATE': ['update', 'patch'], 'DELETE': ['delete', 'deletecollection']}[request.operation].exists(verb, authorizer.group(request.resource.group).resource(request.resource.resource).subresource(request.?subResource.orValue('')).check(verb).allowed())", "name": "clusterWide"}, {"expression": "request.resource.resource + '/' + request.name in namespaceObject.metadata.?annotations[?'stallage.dev/protected-scale'].orValue('').split(',')", "name": "listed"}]

- key: validatingadmissionpolicies/stallage-suspended
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata:
      annotations: {"stallage.dev/digest": "756fe742fca4ca7cb8a10e0a84ecbceb", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-suspended"
      uid: "ab5bb7de-3d70-44a5-8af1-e187fe871774"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:matchConditions": {"k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:matchConstraints": {}, "f:validations": {}, "f:variables": {"k:{\"name\":\"clusterWide\"}": {}, "k:{\"name\":\"deleting\"}": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      failurePolicy: "Fail"
      matchConditions: [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}]
      matchConstraints: {"matchPolicy": "Equivalent", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "Exists"}, {"key": "kiosk.sh/account", "operator": "NotIn", "values": [""]}, {"key": "stallage.dev/suspended", "operator": "Exists"}]}, "objectSelector": {}, "resourceRules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE", "CONNECT"], "resources": ["*/*"], "scope": "Namespaced"}]}
      validations: [{"expression": "variables.deleting || 'system:nodes' in request.userInfo.groups || variables.clusterWide", "message": "the Account is suspended, so you can only read and delete here: ask an administrator to lift spec.suspended", "reason": "Forbidden"}]
      variables: [{"expression": "{'CREATE': ['create'], 'CONNECT': ['create'], 'UPDATE': ['update', 'patch'], 'DELETE': ['delete', 'deletecollection']}[request.operation].exists(verb, authorizer.group(request.resource.group).resource(request.resource.resource).subresource(request.?subResource.orValue('')).check(verb).allowed())", "name": "clusterWide"}, {"expression": "request.?subResource.orValue('') == 'eviction' || (request.operation == 'UPDATE' && request.?subResource.orValue('') == '' && has(oldObject.metadata.deletionTimestamp) && size(object.metadata.?finalizers.orValue([])) < size(oldObject.metadata.?finalizers.orValue([])) && size(dyn(object)) == size(dyn(oldObject)) && dyn(object).all(field, field == 'metadata' || (field in dyn(oldObject) && dyn(object)[field] == dyn(oldObject)[field])))", "name": "deleting"}]

- key: validatingadmissionpolicybindings/stallage-instance-status
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata:
      annotations: {"stallage.dev/digest": "4168dc675a2c169b878fdda9cab1f07e", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-instance-status"
      uid: "b35f1303-1d60-48da-b039-694e69948c60"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:policyName": {}, "f:validationActions": {"v:\"Deny\"": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      policyName: "stallage-instance-status"
      validationActions: ["Deny"]

- key: validatingadmissionpolicybindings/stallage-namespaces
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata:
      annotations: {"stallage.dev/digest": "7ef03bb717d723551d0a38a63471d586", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:01Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-namespaces"
      uid: "2d657392-e5ff-41b4-96d8-a8bcf84d74fd"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:policyName": {}, "f:validationActions": {"v:\"Deny\"": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:01Z"}]
    spec:
      policyName: "stallage-namespaces"
      validationActions: ["Deny"]

- key: validatingadmissionpolicybindings/stallage-objects
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata:
      annotations: {"stallage.dev/digest": "7e1a3d0e17a665a6f76dec5bc719754f", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:01Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-objects"
      uid: "78fe8d45-ab60-4399-a636-872b4d3ab766"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:policyName": {}, "f:validationActions": {"v:\"Deny\"": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:01Z"}]
    spec:
      policyName: "stallage-objects"
      validationActions: ["Deny"]

- key: validatingadmissionpolicybindings/stallage-pod-templates
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata:
      annotations: {"stallage.dev/digest": "c8976528bcd68a4ac5e065ca47a7d651", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-pod-templates"
      uid: "ee8354d5-151e-402a-8906-d0bad28b5514"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:policyName": {}, "f:validationActions": {"v:\"Deny\"": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      policyName: "stallage-pod-templates"
      validationActions: ["Deny"]

- key: validatingadmissionpolicybindings/stallage-policy-cel-probe
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata:
      annotations: {"stallage.dev/digest": "4c6ae67fe52e0ba561479d9cf20c1b66", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:59:26Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/set": "stallage-policy-cel"}
      name: "stallage-policy-cel-probe"
      uid: "a3ef21cc-517b-414a-bcf4-030330a942f5"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:stallage.dev/set": {}}}, "f:spec": {"f:matchResources": {}, "f:policyName": {}, "f:validationActions": {"v:\"Deny\"": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:59:26Z"}]
    spec:
      matchResources: {"matchPolicy": "Equivalent", "namespaceSelector": {}, "objectSelector": {"matchLabels": {"stallage.dev/probe": "998544a0ac382a0ac851e7d5937059ee"}}}
      policyName: "stallage-policy-cel-probe"
      validationActions: ["Deny"]

- key: validatingadmissionpolicybindings/stallage-policy.strict.0
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata:
      annotations: {"stallage.dev/digest": "c6bef613581f33a31b95578a018fa113", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:59:26Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/set": "stallage-policy-cel"}
      name: "stallage-policy.strict.0"
      uid: "593bc4e1-5c62-4030-b20c-0d913eebf38b"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}, "f:stallage.dev/set": {}}}, "f:spec": {"f:policyName": {}, "f:validationActions": {"v:\"Deny\"": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:59:26Z"}]
    spec:
      policyName: "stallage-policy.strict.0"
      validationActions: ["Deny"]

- key: validatingadmissionpolicybindings/stallage-probe
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata:
      annotations: {"stallage.dev/digest": "b2ed2c1ace059f294a1866d35ec0bf5f", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-probe"
      uid: "23679ba0-752a-4eeb-a7ba-9c0171ad8340"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:matchResources": {}, "f:policyName": {}, "f:validationActions": {"v:\"Deny\"": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      matchResources: {"matchPolicy": "Equivalent", "namespaceSelector": {}, "objectSelector": {"matchLabels": {"stallage.dev/probe": "f34334ae593474b4e803c98861b820db"}}}
      policyName: "stallage-probe"
      validationActions: ["Deny"]

- key: validatingadmissionpolicybindings/stallage-scale
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata:
      annotations: {"stallage.dev/digest": "3664aa96503bd9cc90fd7fab21ab9f1e", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-scale"
      uid: "cddf67b8-0db4-42e4-872d-ddbc2b8e058d"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:policyName": {}, "f:validationActions": {"v:\"Deny\"": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      policyName: "stallage-scale"
      validationActions: ["Deny"]

- key: validatingadmissionpolicybindings/stallage-suspended
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata:
      annotations: {"stallage.dev/digest": "1fb08247a25d5842d6bc984867b97c4a", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-suspended"
      uid: "36b76b9c-357f-4fd1-80ee-879b2cd38a56"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:policyName": {}, "f:validationActions": {"v:\"Deny\"": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    spec:
      policyName: "stallage-suspended"
      validationActions: ["Deny"]

- key: mutatingwebhookconfigurations/stallage-policies
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: MutatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "b1948490e5b088f45145d12d6cae3093", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:04Z"
      generation: 2
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-policies"
      uid: "265b13b5-3a84-461b-b310-2fc6d8a9a403"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"accounts-0.policy.stallage.dev\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:caBundle": {}, "f:url": {}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"relevant\"}": {".": {}, "f:expression": {}, "f:name": {}}, "k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:namespaceSelector": {}, "f:reinvocationPolicy": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}, "k:{\"name\":\"probe.stallage.dev\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:caBundle": {}, "f:url": {}}, "f:failurePolicy": {}, "f:name": {}, "f:namespaceSelector": {}, "f:objectSelector": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:59:23Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:OLD_PORT/mutate"}, "failurePolicy": "Fail", "matchConditions": [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}, {"expression": "oldObject == null || object.metadata.?labels != oldObject.metadata.?labels || object.metadata.?annotations != oldObject.metadata.?annotations || !(request.?subResource.orValue('') == 'status' || (object.metadata.?finalizers != oldObject.metadata.?finalizers && object.?spec.hasValue() && object.?spec == oldObject.?spec))", "name": "relevant"}], "matchPolicy": "Equivalent", "name": "accounts-0.policy.stallage.dev", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "Exists"}, {"key": "kiosk.sh/account", "operator": "NotIn", "values": ["", "blue"]}]}, "objectSelector": {}, "reinvocationPolicy": "IfNeeded", "rules": [{"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["configmaps"], "scope": "Namespaced"}], "sideEffects": "None", "timeoutSeconds": 10}
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:OLD_PORT/mutate"}, "failurePolicy": "Fail", "matchPolicy": "Equivalent", "name": "probe.stallage.dev", "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "stallage-system"}}, "objectSelector": {"matchLabels": {"stallage.dev/probe": "c5a5b2639ec952a18a494892b564d4e8"}}, "reinvocationPolicy": "Never", "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"], "scope": "*"}], "sideEffects": "None", "timeoutSeconds": 10}

- key: mutatingwebhookconfigurations/stallage-secrets
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: MutatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "21b820148351e5009badaba75848ac6d", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:02Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-secrets"
      uid: "9a55ae41-61f6-447c-b7d2-5ec954d6a3a0"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"externalsecrets.external-secrets.io\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:caBundle": {}, "f:url": {}}, "f:failurePolicy": {}, "f:name": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:02Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:OLD_PORT/externalsecrets"}, "failurePolicy": "Ignore", "matchPolicy": "Equivalent", "name": "externalsecrets.external-secrets.io", "namespaceSelector": {}, "objectSelector": {}, "reinvocationPolicy": "Never", "rules": [{"apiGroups": ["external-secrets.io"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["externalsecrets"], "scope": "*"}], "sideEffects": "None", "timeoutSeconds": 2}

- key: mutatingwebhookconfigurations/stallage.blue-web.hook
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: MutatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "a0dbeaf2a44493a76b381f30501f2968", "stallage.dev/release": "0.1.0", "stallage.dev/space-webhook": "blue-web/hook"}
      creationTimestamp: "2026-12-30T03:59:38Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage", "stallage.dev/for-space-webhook": ""}
      name: "stallage.blue-web.hook"
      uid: "d4b1cf6f-3d22-44d7-a5be-65f0f19004b2"
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"service": {"name": "kubernetes", "namespace": "default", "path": "/apis/tenancy.kiosk.sh/v1alpha1/reviews/relay/blue-web/hook/hook.example.com", "port": 443}}, "failurePolicy": "Fail", "matchConditions": [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "stallage.dev/unreserved-namespace"}, {"expression": "!(request.userInfo.username in [\"system:serviceaccount:stallage-system:stallage\",\"system:serviceaccount:kube-system:namespace-controller\",\"system:serviceaccount:kube-system:generic-garbage-collector\"]) && !(request.userInfo.username == 'system:kube-controller-manager' && request.operation == 'DELETE')", "name": "stallage.dev/ordinary-requester"}, {"expression": "(object == null || !object.?metadata.?labels[?'stallage.dev/protected'].hasValue()) && (oldObject == null || !oldObject.?metadata.?labels[?'stallage.dev/protected'].hasValue())", "name": "stallage.dev/unprotected-object"}], "matchPolicy": "Equivalent", "name": "hook.example.com", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "In", "values": ["blue"]}]}, "objectSelector": {}, "reinvocationPolicy": "Never", "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["replicationcontrollers"], "scope": "Namespaced"}], "sideEffects": "None", "timeoutSeconds": 6}

- key: validatingwebhookconfigurations/stallage-accountpolicies
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "a269c290e04bf7feeb7076d8fc7776bc", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:03Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-accountpolicies"
      uid: "cf3b41e6-df05-4d6e-89e7-5e845b4ff297"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"accountpolicies.stallage.dev\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:service": {"f:name": {}, "f:namespace": {}, "f:path": {}}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"content-changes\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:03Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"service": {"name": "kubernetes", "namespace": "default", "path": "/apis/tenancy.kiosk.sh/v1alpha1/reviews/policies", "port": 443}}, "failurePolicy": "Fail", "matchConditions": [{"expression": "oldObject == null || object.metadata.generation != oldObject.metadata.generation", "name": "content-changes"}], "matchPolicy": "Equivalent", "name": "accountpolicies.stallage.dev", "namespaceSelector": {}, "objectSelector": {}, "rules": [{"apiGroups": ["stallage.dev"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["accountpolicies"], "scope": "*"}], "sideEffects": "NoneOnDryRun", "timeoutSeconds": 10}

- key: validatingwebhookconfigurations/stallage-accountquotas
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "a08729018c6b74d777d9b85591d156da", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:03Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-accountquotas"
      uid: "5b78ce03-9ab6-46c0-bb9f-49c6b6e2a2e8"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"config.kiosk.sh\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:caBundle": {}, "f:url": {}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"content-changes\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:03Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:OLD_PORT/validate"}, "failurePolicy": "Fail", "matchConditions": [{"expression": "oldObject == null || object.metadata.generation != oldObject.metadata.generation", "name": "content-changes"}], "matchPolicy": "Equivalent", "name": "config.kiosk.sh", "namespaceSelector": {}, "objectSelector": {}, "rules": [{"apiGroups": ["config.kiosk.sh"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["accountquotas"], "scope": "*"}], "sideEffects": "None", "timeoutSeconds": 10}

- key: validatingwebhookconfigurations/stallage-accounts
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "6e8d28c380404baa0d88701604cecef2", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:03Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-accounts"
      uid: "b37c736a-f5d1-4af1-a542-77590ada1e27"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"config.kiosk.sh\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:caBundle": {}, "f:url": {}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"content-changes\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:03Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:OLD_PORT/validate"}, "failurePolicy": "Fail", "matchConditions": [{"expression": "oldObject == null || object.metadata.generation != oldObject.metadata.generation", "name": "content-changes"}], "matchPolicy": "Equivalent", "name": "config.kiosk.sh", "namespaceSelector": {}, "objectSelector": {}, "rules": [{"apiGroups": ["config.kiosk.sh"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["accounts"], "scope": "*"}], "sideEffects": "None", "timeoutSeconds": 10}

- key: validatingwebhookconfigurations/stallage-policies
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "161a9a5c2031fc328378b745cb69716d", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:04Z"
      generation: 3
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-policies"
      uid: "93168999-21c4-4ef8-87de-37abc68bc389"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"accounts-0.policy.stallage.dev\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:caBundle": {}, "f:url": {}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"relevant\"}": {".": {}, "f:expression": {}, "f:name": {}}, "k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:namespaceSelector": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}, "k:{\"name\":\"accounts-1.policy.stallage.dev\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:caBundle": {}, "f:url": {}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"relevant\"}": {".": {}, "f:expression": {}, "f:name": {}}, "k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:namespaceSelector": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}, "k:{\"name\":\"probe.stallage.dev\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:caBundle": {}, "f:url": {}}, "f:failurePolicy": {}, "f:name": {}, "f:namespaceSelector": {}, "f:objectSelector": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:59:37Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:OLD_PORT/validate"}, "failurePolicy": "Fail", "matchConditions": [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}, {"expression": "oldObject == null || object.metadata.?labels != oldObject.metadata.?labels || object.metadata.?annotations != oldObject.metadata.?annotations || !(request.?subResource.orValue('') == 'status' || (object.metadata.?finalizers != oldObject.metadata.?finalizers && object.?spec.hasValue() && object.?spec == oldObject.?spec))", "name": "relevant"}], "matchPolicy": "Equivalent", "name": "accounts-0.policy.stallage.dev", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "In", "values": ["blue"]}]}, "objectSelector": {}, "rules": [{"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["services", "services/status"], "scope": "Namespaced"}], "sideEffects": "None", "timeoutSeconds": 10}
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:OLD_PORT/validate"}, "failurePolicy": "Fail", "matchConditions": [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}, {"expression": "oldObject == null || object.metadata.?labels != oldObject.metadata.?labels || object.metadata.?annotations != oldObject.metadata.?annotations || !(request.?subResource.orValue('') == 'status' || (object.metadata.?finalizers != oldObject.metadata.?finalizers && object.?spec.hasValue() && object.?spec == oldObject.?spec))", "name": "relevant"}], "matchPolicy": "Equivalent", "name": "accounts-1.policy.stallage.dev", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "Exists"}, {"key": "kiosk.sh/account", "operator": "NotIn", "values": ["", "blue"]}]}, "objectSelector": {}, "rules": [{"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["pods", "pods/ephemeralcontainers", "pods/resize", "pods/status"], "scope": "Namespaced"}], "sideEffects": "None", "timeoutSeconds": 10}
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:OLD_PORT/validate"}, "failurePolicy": "Fail", "matchPolicy": "Equivalent", "name": "probe.stallage.dev", "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "stallage-system"}}, "objectSelector": {"matchLabels": {"stallage.dev/probe": "dbf7565f1d969e63b22e7483d16a154e"}}, "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"], "scope": "*"}], "sideEffects": "None", "timeoutSeconds": 10}

- key: validatingwebhookconfigurations/stallage-quota
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "1fe7ca088d1c8272201bea2362235122", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:04Z"
      generation: 2
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-quota"
      uid: "1fd72aee-81b7-422c-92b6-b708890d12ab"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"pods.accountquota-update.kiosk.sh\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:service": {"f:name": {}, "f:namespace": {}, "f:path": {}}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"relevant\"}": {".": {}, "f:expression": {}, "f:name": {}}, "k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:namespaceSelector": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}, "k:{\"name\":\"pods.accountquota.kiosk.sh\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:service": {"f:name": {}, "f:namespace": {}, "f:path": {}}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"unreserved-namespace\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:namespaceSelector": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}, "k:{\"name\":\"probe.stallage.dev\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:service": {"f:name": {}, "f:namespace": {}, "f:path": {}}}, "f:failurePolicy": {}, "f:name": {}, "f:namespaceSelector": {}, "f:objectSelector": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:59:23Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"service": {"name": "kubernetes", "namespace": "default", "path": "/apis/tenancy.kiosk.sh/v1alpha1/reviews/quota", "port": 443}}, "failurePolicy": "Fail", "matchConditions": [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}], "matchPolicy": "Equivalent", "name": "pods.accountquota.kiosk.sh", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "In", "values": ["blue"]}]}, "objectSelector": {}, "rules": [{"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["pods"], "scope": "Namespaced"}, {"apiGroups": [""], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["pods/resize"], "scope": "Namespaced"}], "sideEffects": "NoneOnDryRun", "timeoutSeconds": 10}
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"service": {"name": "kubernetes", "namespace": "default", "path": "/apis/tenancy.kiosk.sh/v1alpha1/reviews/quota", "port": 443}}, "failurePolicy": "Fail", "matchConditions": [{"expression": "!(request.namespace in ['default', 'stallage-system'] || request.namespace.startsWith('kube-'))", "name": "unreserved-namespace"}, {"expression": "has(object.spec.activeDeadlineSeconds) != has(oldObject.spec.activeDeadlineSeconds)", "name": "relevant"}], "matchPolicy": "Equivalent", "name": "pods.accountquota-update.kiosk.sh", "namespaceSelector": {"matchExpressions": [{"key": "kiosk.sh/account", "operator": "In", "values": ["blue"]}]}, "objectSelector": {}, "rules": [{"apiGroups": [""], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["pods"], "scope": "Namespaced"}], "sideEffects": "NoneOnDryRun", "timeoutSeconds": 10}
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"service": {"name": "kubernetes", "namespace": "default", "path": "/apis/tenancy.kiosk.sh/v1alpha1/reviews/quota", "port": 443}}, "failurePolicy": "Fail", "matchPolicy": "Equivalent", "name": "probe.stallage.dev", "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "stallage-system"}}, "objectSelector": {"matchLabels": {"stallage.dev/probe": "64267f2f9c697307276ab48fd1af759a"}}, "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"], "scope": "*"}], "sideEffects": "NoneOnDryRun", "timeoutSeconds": 10}

- key: validatingwebhookconfigurations/stallage-secrets
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "eaf101092164d947b87f9dfbbb5fca4e", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:03Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-secrets"
      uid: "62ccd29c-2aa6-4931-b5fe-5140b8cbfc08"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"externalsecrets.external-secrets.io\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:caBundle": {}, "f:url": {}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"content-changes\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:03Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:OLD_PORT/validate"}, "failurePolicy": "Fail", "matchConditions": [{"expression": "oldObject == null || object.metadata.generation != oldObject.metadata.generation", "name": "content-changes"}], "matchPolicy": "Equivalent", "name": "externalsecrets.external-secrets.io", "namespaceSelector": {}, "objectSelector": {}, "rules": [{"apiGroups": ["external-secrets.io"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["externalsecrets", "secretstores", "clustersecretstores"], "scope": "*"}], "sideEffects": "None", "timeoutSeconds": 10}

- key: validatingwebhookconfigurations/stallage-spacepolicies
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "0fcaee33d445cf873bc9e5680d212125", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:03Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-spacepolicies"
      uid: "fd91db43-044a-4330-b301-778b945d8567"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"spacepolicies.stallage.dev\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:service": {"f:name": {}, "f:namespace": {}, "f:path": {}}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"content-changes\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:03Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"service": {"name": "kubernetes", "namespace": "default", "path": "/apis/tenancy.kiosk.sh/v1alpha1/reviews/policies", "port": 443}}, "failurePolicy": "Fail", "matchConditions": [{"expression": "oldObject == null || object.metadata.generation != oldObject.metadata.generation", "name": "content-changes"}], "matchPolicy": "Equivalent", "name": "spacepolicies.stallage.dev", "namespaceSelector": {}, "objectSelector": {}, "rules": [{"apiGroups": ["stallage.dev"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["spacepolicies"], "scope": "*"}], "sideEffects": "NoneOnDryRun", "timeoutSeconds": 10}

- key: validatingwebhookconfigurations/stallage-spacewebhooks
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "2b1d2ef3fb841536f167868742d78098", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:03Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-spacewebhooks"
      uid: "a7e20a2e-db0a-4528-b669-f4693255d079"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"spacewebhooks.stallage.dev\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:service": {"f:name": {}, "f:namespace": {}, "f:path": {}}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"content-changes\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:03Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"service": {"name": "kubernetes", "namespace": "default", "path": "/apis/tenancy.kiosk.sh/v1alpha1/reviews/spacewebhooks", "port": 443}}, "failurePolicy": "Fail", "matchConditions": [{"expression": "oldObject == null || object.metadata.generation != oldObject.metadata.generation", "name": "content-changes"}], "matchPolicy": "Equivalent", "name": "spacewebhooks.stallage.dev", "namespaceSelector": {}, "objectSelector": {}, "rules": [{"apiGroups": ["stallage.dev"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["spacewebhooks"], "scope": "*"}], "sideEffects": "NoneOnDryRun", "timeoutSeconds": 10}

- key: validatingwebhookconfigurations/stallage-templateinstances
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "f1e2f6fce9055ed1c78ccc62c0ec70d8", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:03Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-templateinstances"
      uid: "49d712d9-54d9-4e12-9abf-cff133282c86"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"config.kiosk.sh\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:caBundle": {}, "f:url": {}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"content-changes\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:03Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:OLD_PORT/validate"}, "failurePolicy": "Fail", "matchConditions": [{"expression": "oldObject == null || object.metadata.generation != oldObject.metadata.generation", "name": "content-changes"}], "matchPolicy": "Equivalent", "name": "config.kiosk.sh", "namespaceSelector": {}, "objectSelector": {}, "rules": [{"apiGroups": ["config.kiosk.sh"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["templateinstances"], "scope": "*"}], "sideEffects": "None", "timeoutSeconds": 10}

- key: validatingwebhookconfigurations/stallage-templates
  object:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata:
      annotations: {"stallage.dev/digest": "1beac41328fb9928483e60dea7a60589", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:03Z"
      generation: 1
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-templates"
      uid: "b92c69c4-45ac-4bd0-b670-59413bcb460c"
      managedFields: [{"apiVersion": "admissionregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:webhooks": {"k:{\"name\":\"config.kiosk.sh\"}": {".": {}, "f:admissionReviewVersions": {}, "f:clientConfig": {"f:caBundle": {}, "f:url": {}}, "f:failurePolicy": {}, "f:matchConditions": {"k:{\"name\":\"content-changes\"}": {".": {}, "f:expression": {}, "f:name": {}}}, "f:name": {}, "f:rules": {}, "f:sideEffects": {}, "f:timeoutSeconds": {}}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:03Z"}]
    webhooks:
    - {"admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:OLD_PORT/validate"}, "failurePolicy": "Fail", "matchConditions": [{"expression": "oldObject == null || object.metadata.generation != oldObject.metadata.generation", "name": "content-changes"}], "matchPolicy": "Equivalent", "name": "config.kiosk.sh", "namespaceSelector": {}, "objectSelector": {}, "rules": [{"apiGroups": ["config.kiosk.sh"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["templates"], "scope": "*"}], "sideEffects": "None", "timeoutSeconds": 10}

- key: services/specs/stallage-system/stallage-external
  object:
    apiVersion: v1
    kind: Service
    metadata:
      annotations: {"stallage.dev/digest": "31bcd72610c753b385bd5ed25ee8cfdb", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:03Z"
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "stallage-external"
      namespace: "stallage-system"
      uid: "e20668b6-9331-4f61-9e56-bd81d4604d90"
      managedFields: [{"apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:externalName": {}, "f:type": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:03Z"}]
    spec:
      externalName: "127.0.0.1"
      sessionAffinity: "None"
      type: "ExternalName"
    status:
      loadBalancer: {}

- key: apiregistration.k8s.io/apiservices/v1alpha1.tenancy.kiosk.sh
  object:
    apiVersion: apiregistration.k8s.io/v1
    kind: APIService
    metadata:
      annotations: {"stallage.dev/digest": "384ff6b6ba881c08de2c8bd6fb2929fc", "stallage.dev/release": "0.1.0"}
      creationTimestamp: "2026-12-30T03:58:03Z"
      labels: {"app.kubernetes.io/managed-by": "stallage"}
      name: "v1alpha1.tenancy.kiosk.sh"
      uid: "b253139f-b96e-4d91-b8a2-060dd6ed10aa"
      managedFields: [{"apiVersion": "apiregistration.k8s.io/v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:annotations": {"f:stallage.dev/digest": {}, "f:stallage.dev/release": {}}, "f:labels": {"f:app.kubernetes.io/managed-by": {}}}, "f:spec": {"f:caBundle": {}, "f:group": {}, "f:groupPriorityMinimum": {}, "f:service": {"f:name": {}, "f:namespace": {}, "f:port": {}}, "f:version": {}, "f:versionPriority": {}}}, "manager": "stallage", "operation": "Apply", "time": "2026-12-30T03:58:03Z"}]
    spec:
      group: "tenancy.kiosk.sh"
      groupPriorityMinimum: 10000
      service: {"name": "stallage-external", "namespace": "stallage-system", "port": OLD_PORT}
      version: "v1alpha1"
      versionPriority: 1000
