//! The modes, and what each registers in the cluster.

use std::str::FromStr;

use serde_json::{Value, json};
use stallage_api::keys;
use stallage_api::secrets::{ClusterSecretStore, ExternalSecret, GROUP, SecretStore, definition};
use stallage_platform::install::{Installation, MANAGED_BY};
use stallage_platform::{Cluster, Error, path};

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const RESOURCES: [&str; 3] = ["externalsecrets", "secretstores", "clustersecretstores"];

/// Who syncs ExternalSecrets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// External if the operator's CRDs are installed, and otherwise builtin.
    Auto,
    /// Stallage installs the CRDs, and syncs.
    Builtin,
    /// External Secrets Operator syncs, and Stallage only admits.
    External,
    Off,
}

#[derive(Debug, thiserror::Error)]
pub enum ModeError {
    #[error("cannot tell whether External Secrets Operator is installed: {0}")]
    Unknown(#[from] Error),
    #[error(
        "--secrets=builtin would overwrite the CRD {0}, which is not Stallage's: use --secrets=external, or \
         remove the operator and then run kubectl label --overwrite crd {0} app.kubernetes.io/managed-by=stallage"
    )]
    Foreign(String),
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "builtin" => Ok(Self::Builtin),
            "external" => Ok(Self::External),
            "off" => Ok(Self::Off),
            _ => Err("write auto, builtin, external or off"),
        }
    }
}

impl Mode {
    /// The mode to run in on `cluster`, which is never [`Self::Auto`].
    pub async fn resolve(self, cluster: &Cluster) -> Result<Self, ModeError> {
        if matches!(self, Self::External | Self::Off) {
            return Ok(self);
        }
        for name in RESOURCES.map(|resource| format!("{resource}.{GROUP}")) {
            let found: Option<Value> =
                cluster.get(&path::item(DEFINITIONS, &name)).metadata_only().optional().await?;
            if found.is_some_and(|definition| definition["metadata"]["labels"][MANAGED_BY.0] != MANAGED_BY.1)
            {
                return if self == Self::Auto { Ok(Self::External) } else { Err(ModeError::Foreign(name)) };
            }
        }
        Ok(Self::Builtin)
    }
}

/// What secrets need registered in the cluster. [`Mode::Auto`] counts as builtin.
pub fn manifests(installation: &Installation, mode: Mode) -> Vec<Value> {
    let mut configuration = installation.validation_of::<ExternalSecret>();
    configuration["metadata"]["name"] = "stallage-secrets".into();
    let webhook = &mut configuration["webhooks"][0];
    let mut objects = match mode {
        Mode::Off => return Vec::new(),
        Mode::Auto | Mode::Builtin => {
            webhook["rules"][0]["resources"] = json!(RESOURCES);
            vec![
                definition::<ExternalSecret>(),
                definition::<SecretStore>(),
                definition::<ClusterSecretStore>(),
            ]
        }
        // The kinds are the operator's, so nothing outside the Spaces may wait on Stallage.
        Mode::External => {
            webhook["rules"][0]["resources"] = json!(["externalsecrets", "secretstores", "pushsecrets"]);
            webhook["namespaceSelector"] =
                json!({ "matchExpressions": [{ "key": keys::ACCOUNT, "operator": "Exists" }] });
            if let Value::Array(conditions) = &mut webhook["matchConditions"] {
                conditions.push(installation.unreserved_expression());
            }
            Vec::new()
        }
    };
    let (read, write) =
        (["get", "list", "watch"], ["create", "update", "patch", "delete", "deletecollection"]);
    objects.extend([
        configuration,
        role("view", &["view", "edit", "admin"], &read),
        role("edit", &["edit", "admin"], &write),
    ]);
    objects
}

fn role(name: &str, aggregated_to: &[&str], verbs: &[&str]) -> Value {
    let label = |role: &&str| (format!("rbac.authorization.k8s.io/aggregate-to-{role}"), "true");
    json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {
            "name": format!("stallage:secrets-{name}"),
            "labels": aggregated_to.iter().map(label).collect::<Value>(),
        },
        "rules": [{ "apiGroups": [GROUP], "resources": ["externalsecrets", "secretstores"], "verbs": verbs }],
    })
}
