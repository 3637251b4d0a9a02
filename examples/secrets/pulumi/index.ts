// Stallage registers every API used here. Declare no APIService: one for external-secrets.io breaks that group.
import * as k8s from "@pulumi/kubernetes";

const store = new k8s.apiextensions.CustomResource("demo", {
  apiVersion: "external-secrets.io/v1",
  kind: "ClusterSecretStore",
  metadata: { name: "demo" },
  spec: { provider: { fake: { data: [{ key: "teams/green/db", value: '{"password": "swordfish"}' }] } } },
});

const account = new k8s.apiextensions.CustomResource("green", {
  apiVersion: "tenancy.kiosk.sh/v1alpha1",
  kind: "Account",
  metadata: { name: "green" },
  spec: {
    subjects: [{ kind: "User", name: "green", apiGroup: "rbac.authorization.k8s.io" }],
    secrets: { stores: [{ name: store.metadata.name, keyPrefixes: ["teams/green/"] }] },
  },
});

const space = new k8s.apiextensions.CustomResource("green-app", {
  apiVersion: "tenancy.kiosk.sh/v1alpha1",
  kind: "Space",
  metadata: { name: "green-app" },
  // An ID is unknown until its object exists, so a first preview does not try a Space of no Account.
  spec: { account: account.id },
});

new k8s.apiextensions.CustomResource("db", {
  apiVersion: "external-secrets.io/v1",
  kind: "ExternalSecret",
  metadata: { name: "db", namespace: space.metadata.name },
  spec: {
    secretStoreRef: { kind: "ClusterSecretStore", name: store.metadata.name },
    dataFrom: [{ extract: { key: "teams/green/db" } }],
  },
});
