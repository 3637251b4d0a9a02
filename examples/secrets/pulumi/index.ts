// Stallage registers every API used here. Declare no APIService: one for external-secrets.io breaks that group.
import * as k8s from "@pulumi/kubernetes";

const account = new k8s.apiextensions.CustomResource("green", {
  apiVersion: "tenancy.kiosk.sh/v1alpha1",
  kind: "Account",
  metadata: { name: "green" },
  spec: {
    subjects: [{ kind: "User", name: "green", apiGroup: "rbac.authorization.k8s.io" }],
    secrets: { stores: [{ name: "demo", keyPrefixes: ["teams/green/"] }] },
  },
});

const space = new k8s.apiextensions.CustomResource("green-app", {
  apiVersion: "tenancy.kiosk.sh/v1alpha1",
  kind: "Space",
  metadata: { name: "green-app" },
  spec: { account: account.metadata.name },
});

new k8s.apiextensions.CustomResource("db", {
  apiVersion: "external-secrets.io/v1",
  kind: "ExternalSecret",
  metadata: { name: "db", namespace: space.metadata.name },
  spec: {
    secretStoreRef: { kind: "ClusterSecretStore", name: "demo" },
    dataFrom: [{ extract: { key: "teams/green/db" } }],
  },
});
