//! Admission: what Stallage does not implement, and what the fence does not let through.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Secret;
use serde_json::Value;
use stallage_api::secrets::GROUP;
use stallage_api::{FieldError, keys};
use stallage_platform::json::{items, text};
use stallage_platform::{Error, Platform, path};
use stallage_serving::Refusal;
use stallage_serving::admission::{Admitted, Review, Reviewer};

use crate::Shared;
use crate::failure::Failure;
use crate::fence::Fence;
use crate::keyspace::Keyspace;
use crate::spec::{
    check_entries, check_generator, check_store, check_target, cluster_store, entries, faults, provider,
    store_key, store_of,
};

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
        let faults = self.faults(review, &object, account.is_some()).await;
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

    async fn faults(&self, review: &Review<'_>, object: &Value, in_space: bool) -> Vec<FieldError> {
        let (kind, spec) = (text(&object["kind"]), &object["spec"]);
        let namespace = Some(review.namespace.as_str()).filter(|namespace| !namespace.is_empty());
        if self.builtin.is_some() {
            // Compiling patterns and parsing templates would hold up other requests.
            let (kind, spec, namespace) = (kind.to_owned(), spec.clone(), namespace.map(str::to_owned));
            let found = tokio::task::spawn_blocking(move || faults(&kind, &spec, namespace.as_deref())).await;
            found.unwrap_or_else(|_| vec![FieldError::new("spec", "it could not be checked: try again")])
        } else if kind == "SecretStore" && in_space {
            // What Stallage does not understand, it cannot fence.
            provider(spec).map_or_else(|fault| vec![fault], |provider| provider.faults(namespace))
        } else {
            Vec::new()
        }
    }

    async fn judge(
        &self,
        review: &Review<'_>,
        spec: &Value,
        fence: &Fence,
        cached: bool,
    ) -> Result<(), Failure> {
        match review.resource.resource.as_str() {
            "secretstores" => check_store(spec, fence),
            "pushsecrets" => {
                check_generator(&spec["selector"]["generatorRef"])?;
                if items(&spec["secretStoreRefs"]).iter().any(|store| store["kind"] == "ClusterSecretStore") {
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
                let mut keyspaces = BTreeMap::new();
                for (_, entry) in entries(spec) {
                    // Only a granted store is looked up, so that a spec cannot make Stallage read without end.
                    if let Some(store) = cluster_store(store_of(spec, entry))
                        && !keyspaces.contains_key(store)
                        && fence.keys(store, Keyspace::Plain).is_ok()
                    {
                        keyspaces.insert(store, self.keyspace(review, store, cached).await?);
                    }
                }
                check_entries(spec, fence, &|store| keyspaces.get(store).cloned().flatten(), is_last)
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
        if !items(&spec["target"]["template"]["templateFrom"]).iter().all(is_harmless) {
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
