//! Converges a namespace's metadata and bindings on what its Account says.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Namespace;
use serde_json::json;
use stallage_api::keys;
use stallage_platform::status::merge_patch;
use stallage_platform::{
    AccountRecord, Controller, Error, NamespaceRecord, Next, Platform, Queue, Reconciler, Term, path,
};

use super::MandatoryInstances;
use super::furnishing::Furnishing;
use super::metadata::Metadata;
use crate::bindings::{self, Step};
use crate::faults::Faults;
use crate::rbac::Rbac;

/// How long the request that creates a Space is left to finish it. Then it may have crashed.
const HEAD_START: Duration = Duration::from_secs(1);

pub(crate) fn controller(
    platform: &Arc<Platform>,
    rbac: &Rbac,
    mandatory: &MandatoryInstances,
    faults: &Faults,
) -> Controller {
    let queue = Queue::default();
    let keys = queue.clone();
    platform.namespaces.subscribe(move |change| {
        let Some(namespace) = change.new else { return };
        // Whoever ends the initializing goes on to give access.
        let is_initializing =
            |namespace: &NamespaceRecord| namespace.annotations.contains_key(keys::INITIALIZING);
        let being_created = change.old.is_none_or(|old| {
            is_initializing(old) && !is_initializing(namespace) && old.account == namespace.account
        }) && namespace.annotations.contains_key(keys::RESERVATION);
        if change.alters(|namespace| (&namespace.labels, &namespace.annotations)) {
            keys.add_after(&namespace.name, if being_created { HEAD_START } else { Duration::ZERO });
        }
    });
    let keys = queue.clone();
    platform.on_account_change(
        |change| change.alters(|account| (&account.uid, &account.spec, account.is_live())),
        move |space| keys.add(space),
    );
    let keys = queue.clone();
    rbac.bindings.subscribe(move |change| {
        if let Some(binding) = change.both().find(|binding| bindings::is_named_like_ours(binding)) {
            keys.add_after(
                &binding.identity.namespace,
                if change.old.is_none() { HEAD_START } else { Duration::ZERO },
            );
        }
    });
    let (keys, namespaces) = (queue.clone(), platform.namespaces.clone());
    mandatory.subscribe(move |name| {
        let Some(namespace) = namespaces.get(name) else { return };
        let being_created = [keys::INITIALIZING, keys::RESERVATION]
            .iter()
            .all(|key| namespace.annotations.contains_key(*key));
        keys.add_after(name, if being_created { HEAD_START } else { Duration::ZERO });
    });
    let spaces = Spaces {
        platform: platform.clone(),
        rbac: rbac.clone(),
        mandatory: mandatory.clone(),
        faults: faults.clone(),
    };
    Controller::new("spaces", 8, queue, Arc::new(spaces))
}

struct Spaces {
    platform: Arc<Platform>,
    rbac: Rbac,
    mandatory: MandatoryInstances,
    faults: Faults,
}

#[async_trait]
impl Reconciler for Spaces {
    fn begin(&self, _: &Term) -> Vec<String> {
        self.platform.namespaces.keys()
    }

    async fn reconcile(&self, name: &str) -> Result<Next, Error> {
        let namespace = self.platform.namespaces.get(name);
        let outcome = match &namespace {
            Some(namespace) => self.converge(namespace).await,
            None => Ok(()),
        };
        // A lost race is tried again at once, and says nothing either way.
        if !outcome.as_ref().is_err_and(Error::is_outdated) {
            let account = namespace.as_ref().and_then(|namespace| namespace.account.as_deref());
            self.faults.record(name, account, outcome.as_ref().err().map(ToString::to_string));
        }
        outcome.map(|()| Next::OnChange)
    }

    fn end(&self) {
        self.faults.clear();
    }
}

impl Spaces {
    async fn converge(&self, namespace: &NamespaceRecord) -> Result<(), Error> {
        let name = &namespace.name;
        let existing = self.rbac.bindings.in_namespace(name);
        let owner = match namespace
            .account
            .as_deref()
            .map(|account| (account, self.platform.accounts.get(account)))
        {
            // Another replica may have made this Space for an Account that our cache has yet to show.
            Some((account, None)) if !bindings::plan(None, &existing).is_empty() => {
                self.platform.read_account(account).await?.map(Arc::new)
            }
            other => other.and_then(|(_, cached)| cached),
        };
        let owner = owner.as_deref().filter(|account| account.is_live());

        let furnishing =
            owner.map(|owner| self.mandatory.furnishing(name, owner, bindings::admit(owner, &existing)));
        let admitted = owner.filter(|_| !furnishing.as_ref().is_some_and(Furnishing::withholds_access));

        // Access comes last, but it must also go even if the metadata cannot be written.
        let mut marked = self.converge_metadata(namespace, owner, furnishing.as_ref()).await;
        let steps = bindings::plan(admitted, &existing);
        if marked.is_ok()
            && !namespace.terminating
            && steps.iter().any(|step| matches!(step, Step::Create(_)))
        {
            marked = self.platform.space_setup.prepare(namespace).await;
        }
        for step in steps {
            if !matches!(step, Step::Create(_)) || (marked.is_ok() && !namespace.terminating) {
                step.take(&self.platform.cluster, name).await?;
            }
        }
        marked
    }

    async fn converge_metadata(
        &self,
        namespace: &NamespaceRecord,
        owner: Option<&AccountRecord>,
        furnishing: Option<&Furnishing>,
    ) -> Result<(), Error> {
        // A deleted Account's namespaces keep what it gave them: a template may hold their Pod Security level.
        if namespace.account.is_some() && owner.is_none() {
            return Ok(());
        }
        let current = Metadata::from(namespace);
        let mut wanted = current.clone().owned_by(owner).marked(&self.platform, &namespace.name, owner);
        // The instances of a terminating namespace go, and that is no failure.
        if let Some(furnishing) = furnishing.filter(|_| !namespace.terminating) {
            furnishing.record_in(&mut wanted);
        }
        // A label that names no owner, being empty or on a reserved namespace, is not Stallage's to remove.
        wanted.labels.extend(
            current.labels.get_key_value(keys::ACCOUNT).map(|(key, value)| (key.clone(), value.clone())),
        );
        let outcome = self.write_metadata(namespace, &current, &wanted).await;
        // What restricts tenants must not wait on the rest: annotations may be full, or a template's label refused.
        if outcome.as_ref().is_err_and(|error| matches!(error.code(), Some(400 | 403 | 422))) {
            for part in current.steps_towards(&wanted) {
                if self.write_metadata(namespace, &current, &part).await.is_ok() {
                    break;
                }
            }
        }
        outcome
    }

    async fn write_metadata(
        &self,
        namespace: &NamespaceRecord,
        current: &Metadata,
        wanted: &Metadata,
    ) -> Result<(), Error> {
        if wanted == current {
            return Ok(());
        }
        let mut patch = merge_patch(&json!(current), &json!(wanted));
        patch["resourceVersion"] = namespace.revision.to_string().into();
        let path = path::of::<Namespace>(&namespace.name);
        self.platform.cluster.merge(&path, &json!({ "metadata": patch })).metadata_only().run().await
    }
}
