//! The modes, and what each registers in the cluster.

use std::str::FromStr;
use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use serde_json::{Value, json};
use stallage_api::keys;
use stallage_api::secrets::{ClusterSecretStore, ExternalSecret, GROUP, SecretStore, definition};
use stallage_platform::install::{self, Installation, is_managed};
use stallage_platform::{Cluster, Controller, Error, Next, Queue, Reconciler, Term, path};

use crate::finalizers;

const WEBHOOKS: &str = "stallage-secrets";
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
            if found.is_some_and(|definition| !is_managed(&definition)) {
                return if self == Self::Auto { Ok(Self::External) } else { Err(ModeError::Foreign(name)) };
            }
        }
        Ok(Self::Builtin)
    }
}

/// What secrets need registered in the cluster. [`Mode::Auto`] counts as builtin.
pub fn manifests(installation: &Installation, mode: Mode) -> Vec<Value> {
    let mut configuration = installation.validation_of::<ExternalSecret>();
    configuration["metadata"]["name"] = WEBHOOKS.into();
    let webhook = &mut configuration["webhooks"][0];
    let mut objects = match mode {
        Mode::Off => return Vec::new(),
        Mode::Auto | Mode::Builtin => {
            webhook["rules"][0]["resources"] = json!(RESOURCES);
            vec![
                definition::<ExternalSecret>(),
                definition::<SecretStore>(),
                definition::<ClusterSecretStore>(),
                presetting(installation),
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

/// It fails open, since a sync sets the finalizers too.
fn presetting(installation: &Installation) -> Value {
    let mut configuration = installation.validation_at::<ExternalSecret>(finalizers::ENDPOINT);
    (configuration["kind"], configuration["metadata"]["name"]) =
        ("MutatingWebhookConfiguration".into(), WEBHOOKS.into());
    let webhook = &mut configuration["webhooks"][0];
    webhook["rules"][0]["operations"] = json!(["CREATE"]);
    (webhook["failurePolicy"], webhook["timeoutSeconds"]) = ("Ignore".into(), 2.into());
    webhook["matchConditions"] = json!([]);
    configuration
}

/// The controller that removes the webhooks of an earlier mode. CRDs and roles stay, as they do on uninstalling.
pub(crate) fn sweeper(cluster: &Cluster, mode: Mode) -> Controller {
    let mut paths = vec![path::of::<MutatingWebhookConfiguration>(WEBHOOKS)];
    paths.extend((mode == Mode::Off).then(|| path::of::<ValidatingWebhookConfiguration>(WEBHOOKS)));
    Controller::new(
        "secrets-mode",
        1,
        Queue::default(),
        Arc::new(Sweeper { cluster: cluster.clone(), paths }),
    )
}

struct Sweeper {
    cluster: Cluster,
    paths: Vec<String>,
}

#[async_trait]
impl Reconciler for Sweeper {
    fn begin(&self, _: &Term) -> Vec<String> {
        self.paths.clone()
    }

    async fn reconcile(&self, path: &str) -> Result<Next, Error> {
        self.cluster.delete(path, &json!({})).optional::<Value>().await.map(|_| Next::OnChange)
    }
}

fn role(name: &str, aggregated_to: &[&str], verbs: &[&str]) -> Value {
    install::role(
        &format!("stallage:secrets-{name}"),
        aggregated_to,
        GROUP,
        &["externalsecrets", "secretstores"],
        verbs,
    )
}
