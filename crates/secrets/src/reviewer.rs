//! Admission: what Stallage does not implement, and what the fence does not let through.
//!
//! The fence reads untyped JSON, so that it also holds for External Secrets Operator's wider schema.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Secret;
use serde_json::Value;
use stallage_api::secrets::{self, ExternalSecretSpec, GROUP, Provider, SecretStoreSpec, is_token_type};
use stallage_api::{FieldError, keys};
use stallage_platform::{Error, Platform, path};
use stallage_serving::Refusal;
use stallage_serving::admission::{Admitted, Review, Reviewer};

use crate::failure::Failure;
use crate::fence::Fence;
use crate::keyspace::Keyspace;
use crate::{Shared, template};

/// The operator's generators that use no identity and no network.
const HARMLESS_GENERATORS: [&str; 4] = ["Password", "UUID", "SSHKey", "Fake"];

pub(crate) struct SecretsReviewer {
    pub(crate) platform: Arc<Platform>,
    /// `None` if External Secrets Operator syncs.
    pub(crate) builtin: Option<Arc<Shared>>,
}

#[async_trait]
impl Reviewer for SecretsReviewer {
    async fn review(&self, review: &Review<'_>) -> Result<Admitted, Refusal> {
        let Some(object) = review.object.filter(|_| review.resource.group == GROUP) else {
            return Ok(Admitted::default());
        };
        let object: Value = serde_json::from_str(object.get()).map_err(Error::from)?;
        let account = if review.namespace.is_empty() {
            None
        } else {
            self.platform.owner_of(&review.namespace).await?
        };
        let faults = self.faults(review, &object["spec"], account.is_some());
        if !faults.is_empty() {
            return Err(Refusal::invalid(GROUP, text(&object["kind"]), &review.name, &faults));
        }
        let Some(account) = account else { return Ok(Admitted::default()) };

        // A sync judges again, so in the builtin mode the cache may admit. It may not refuse: a grant can be new.
        if self.builtin.is_some() {
            let fence = Fence::new(Some(account.clone()), self.platform.accounts.get(&account).as_deref());
            if self.judge(review, &object["spec"], &fence, true).await.is_ok() {
                return Ok(Admitted::default());
            }
        }
        let record = self.platform.read_account(&account).await?;
        match self.judge(review, &object["spec"], &Fence::new(Some(account), record.as_ref()), false).await {
            Ok(()) => Ok(Admitted::default()),
            Err(failure) => Err(Refusal::forbidden(&review.group_resource(), &review.name, failure)),
        }
    }
}

impl SecretsReviewer {
    /// Whether another controller may sync what reads the store with this key, so that nothing judges it again.
    fn is_last_check(&self, store: &str) -> bool {
        self.builtin.as_ref().is_none_or(|shared| {
            let records = &shared.records;
            records.operator_runs(&self.platform) || records.store(store).is_some_and(|it| it.is_foreign())
        })
    }

    fn faults(&self, review: &Review<'_>, spec: &Value, in_space: bool) -> Vec<FieldError> {
        let namespace = Some(review.namespace.as_str()).filter(|namespace| !namespace.is_empty());
        let faults = match (review.resource.resource.as_str(), self.builtin.is_some()) {
            ("externalsecrets", true) => secrets::decode::<ExternalSecretSpec>("spec", spec)
                .map(|spec| [spec.faults(), template::faults(&spec)].concat()),
            ("secretstores" | "clustersecretstores", true) => {
                secrets::decode::<SecretStoreSpec>("spec", spec).map(|spec| spec.faults(namespace))
            }
            // What Stallage does not understand, it cannot fence.
            ("secretstores", false) if in_space => provider(spec).map(|provider| provider.faults(namespace)),
            _ => Ok(Vec::new()),
        };
        faults.unwrap_or_else(|fault| vec![fault])
    }

    async fn judge(
        &self,
        review: &Review<'_>,
        spec: &Value,
        fence: &Fence,
        cached: bool,
    ) -> Result<(), Failure> {
        match review.resource.resource.as_str() {
            "secretstores" => {
                fence.check_server(&provider(spec).map_err(|fault| Failure::invalid(fault.to_string()))?)
            }
            "pushsecrets" => {
                check_generator(&spec["selector"]["generatorRef"])?;
                if list(&spec["secretStoreRefs"]).any(|store| store["kind"] == "ClusterSecretStore") {
                    return Err(Failure::invalid(
                        "a grant is only for reading: push to a SecretStore of this Space",
                    ));
                }
                Ok(())
            }
            "externalsecrets" => {
                check_target(spec)?;
                // One store of another controller makes the whole ExternalSecret that controller's.
                let stores: BTreeSet<_> = entries(spec)
                    .iter()
                    .map(|(_, entry)| store_key(&review.namespace, store_of(spec, entry)))
                    .collect();
                let is_last = stores.iter().any(|store| self.is_last_check(store));
                if is_last {
                    self.check_operator_s_target(review, spec).await?;
                }
                let mut known: Vec<(&str, Option<Keyspace>)> = Vec::new();
                for (field, entry) in entries(spec) {
                    check_generator(&entry["sourceRef"]["generatorRef"])
                        .map_err(|failure| failure.at(&field))?;
                    let Some(store) = cluster_store(store_of(spec, entry)) else { continue };
                    let keyspace = if let Some((_, keyspace)) = known.iter().find(|(name, _)| *name == store)
                    {
                        keyspace.clone()
                    } else {
                        fence.keys(store, Keyspace::Plain).map_err(|failure| failure.at(&field))?;
                        let keyspace = self.keyspace(review, store, cached).await?;
                        known.push((store, keyspace.clone()));
                        keyspace
                    };
                    check_entry(entry, fence, store, keyspace, is_last)
                        .map_err(|failure| failure.at(&field))?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// `None` if there is no such ClusterSecretStore.
    async fn keyspace(
        &self,
        review: &Review<'_>,
        store: &str,
        cached: bool,
    ) -> Result<Option<Keyspace>, Error> {
        if let Some(shared) = self.builtin.as_ref().filter(|_| cached) {
            return Ok(shared.records.store(store).map(|record| record.keyspace.clone()));
        }
        let stores = format!("{}/clustersecretstores", path::group_version(GROUP, &review.resource.version));
        let found: Option<Value> = self.platform.cluster.get(&path::item(&stores, store)).optional().await?;
        Ok(found.map(|store| Keyspace::of(&store["spec"]["provider"])))
    }

    /// The operator passes the guards, and would overwrite what a tenant may not.
    async fn check_operator_s_target(&self, review: &Review<'_>, spec: &Value) -> Result<(), Failure> {
        let is_harmless = |from: &Value| matches!(text(&from["target"]), "" | "Data" | "Annotations");
        if !list(&spec["target"]["template"]["templateFrom"]).all(is_harmless) {
            return Err(Failure::invalid(
                "a templateFrom that fills more than a Secret's Data or Annotations could mark it protected: set \
                 labels in spec.target.template.metadata",
            ));
        }
        let name = spec["target"]["name"].as_str().filter(|name| !name.is_empty()).unwrap_or(&review.name);
        let path = path::item(&path::within::<Secret>(&review.namespace), name);
        let found: Option<Value> = self.platform.cluster.get(&path).metadata_only().optional().await?;
        let metadata = &found.unwrap_or_default()["metadata"];
        let what = if metadata["labels"][keys::PROTECTED].is_string() {
            "managed for the Account"
        } else if metadata["annotations"]["kubernetes.io/service-account.name"].is_string() {
            "a token Secret"
        } else {
            return Ok(());
        };
        Err(Failure::invalid(format!("Secret {name} is {what}: choose another spec.target.name")))
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn entries(spec: &Value) -> Vec<(String, &Value)> {
    let of = |name: &'static str| {
        list(&spec[name]).enumerate().map(move |(index, entry)| (format!("spec.{name}[{index}]"), entry))
    };
    of("data").chain(of("dataFrom")).collect()
}

/// The reference to the store that `entry` reads.
fn store_of<'a>(spec: &'a Value, entry: &'a Value) -> &'a Value {
    let own = Some(&entry["sourceRef"]["storeRef"]).filter(|store| !text(&store["name"]).is_empty());
    own.unwrap_or(&spec["secretStoreRef"])
}

fn cluster_store(store: &Value) -> Option<&str> {
    (store["kind"] == "ClusterSecretStore").then(|| text(&store["name"]))
}

fn store_key(namespace: &str, store: &Value) -> String {
    cluster_store(store).map_or_else(|| format!("{namespace}/{}", text(&store["name"])), str::to_owned)
}

fn provider(spec: &Value) -> Result<Provider, FieldError> {
    let mut provider = spec["provider"].clone();
    // The operator's CRD fills this in. It only chooses among the operator's libraries.
    if let Some(Value::Object(azure)) = provider.get_mut("azurekv") {
        azure.remove("useAzureSDK");
    }
    secrets::decode("spec.provider", &provider)
}

fn check_entry(
    entry: &Value,
    fence: &Fence,
    store: &str,
    keyspace: Option<Keyspace>,
    is_last_check: bool,
) -> Result<(), Failure> {
    let exists = keyspace.is_some();
    let keys = fence.keys(store, keyspace.unwrap_or(Keyspace::Plain))?;
    let only_chance = is_last_check && keys.is_fenced();
    if only_chance && !exists {
        return Err(Failure::invalid(format!(
            "ClusterSecretStore {store} does not exist yet: create it first"
        )));
    }
    // In v1alpha1, an entry of dataFrom is a reference itself.
    for remote in
        [&entry["remoteRef"], &entry["extract"], entry].into_iter().filter(|it| it["key"].is_string())
    {
        keys.admit(text(&remote["key"]), text(&remote["version"]))?;
    }
    if entry["find"].is_object() {
        if only_chance {
            return Err(Failure::invalid(format!(
                "External Secrets Operator would not keep a find within the prefixes granted in \
                     ClusterSecretStore {store}: name each key with data or extract"
            )));
        }
        keys.roots(text(&entry["find"]["path"]))?;
    }
    Ok(())
}

fn check_generator(generator: &Value) -> Result<(), Failure> {
    if generator.is_null() || HARMLESS_GENERATORS.contains(&text(&generator["kind"])) {
        return Ok(());
    }
    Err(Failure::invalid(format!(
        "generatorRef to a {} could act with the operator's identity: a Space may use {}",
        text(&generator["kind"]),
        HARMLESS_GENERATORS.join(", ")
    )))
}

fn check_target(spec: &Value) -> Result<(), Failure> {
    let template = &spec["target"]["template"];
    let why = if !spec["target"]["manifest"].is_null() {
        "spec.target.manifest would write other kinds than Secrets with the operator's rights: leave it out"
            .into()
    } else if is_token_type(text(&template["type"])) {
        "spec.target.template.type: token Secrets are never synced; choose another type".into()
    } else if !template["metadata"]["labels"][keys::PROTECTED].is_null() {
        format!(
            "spec.target.template: protected objects are never synced; remove the label {}",
            keys::PROTECTED
        )
    } else {
        return Ok(());
    };
    Err(Failure::invalid(why))
}
