//! Keeps each namespace's NetworkPolicies right as Spaces, Accounts, Nodes and Services change.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};
use stallage_api::keys;
use stallage_platform::{Controller, Error, Next, Queue, Reconciler, Term};
use stallage_serving::Refusal;

use crate::decide::{Addresses, Policy, Space, narrow};
use crate::store::{PolicyRecord, SELECTS_NAMESPACES, Store};
use crate::writer::Writer;

/// The key for a change of the Nodes. No namespace has such a name.
const ADDRESSES: &str = "/addresses";
/// Nodes that join together share one round of writes.
const BATCH: Duration = Duration::from_millis(500);
/// How long the request that creates a Space is left to store its policies.
const HEAD_START: Duration = Duration::from_secs(1);
const RECHECK: Duration = Duration::from_secs(1);
/// How many of one namespace's policies are narrowed in one round.
const MAX_PATCHES: usize = 20;

pub(crate) fn controller(store: &Arc<Store>) -> Controller {
    let queue = Queue::default();
    let (keys, policies) = (queue.clone(), store.policies.clone());
    store.platform.namespaces.subscribe(move |change| {
        let Some(namespace) = change.subject() else { return };
        if change.alters(|it| (&it.account, &it.last_account, it.annotations.get(keys::ISOLATION))) {
            let has = |key: &str| namespace.annotations.contains_key(key);
            let is_being_created = change.old.is_none() && has(keys::RESERVATION) && !has(keys::INITIALIZING);
            keys.add_after(&namespace.name, if is_being_created { HEAD_START } else { Duration::ZERO });
        }
        if change.alters(|namespace| &namespace.labels) {
            for policy in policies.find(SELECTS_NAMESPACES) {
                if policy
                    .selected_namespaces
                    .iter()
                    .any(|it| change.both().any(|both| it.matches(&both.labels)))
                {
                    keys.add(&policy.identity.namespace);
                }
            }
        }
    });
    let keys = queue.clone();
    store.platform.on_account_change(
        |change| change.alters(|account| (&account.spec.isolation, account.is_live())),
        move |space| keys.add(space),
    );
    let keys = queue.clone();
    store.policies.subscribe(move |change| {
        if change.alters(|policy| (policy.spec.get(), &policy.annotations, policy.is_labelled())) {
            change.both().for_each(|policy| keys.add(&policy.identity.namespace));
        }
    });
    let keys = queue.clone();
    store.services.subscribe(move |change| {
        if change.old != change.new {
            change.both().flat_map(Arc::as_ref).for_each(|(namespace, _)| keys.add(namespace));
        }
    });
    let keys = queue.clone();
    store.on_address_change(move || keys.add_after(ADDRESSES, BATCH));
    let networks = Networks { store: store.clone(), queue: queue.clone(), addresses: Mutex::default() };
    Controller::new("network", 8, queue, Arc::new(networks))
}

struct Networks {
    store: Arc<Store>,
    queue: Queue,
    /// Those that the latest reconciliation used.
    addresses: Mutex<Arc<Addresses>>,
}

#[async_trait]
impl Reconciler for Networks {
    fn begin(&self, _: &Term) -> Vec<String> {
        *self.addresses.lock() = self.store.addresses();
        self.store.platform.namespaces.keys()
    }

    async fn reconcile(&self, name: &str) -> Result<Next, Error> {
        self.follow_addresses();
        let store = &self.store;
        let Some(namespace) = store.platform.namespaces.get(name).filter(|it| !it.terminating) else {
            return Ok(Next::OnChange);
        };
        let space = store.enforced(&namespace);
        let own = Writer(store.clone()).converge(name, space.as_ref()).await;
        let others = self.narrow_others(name, space.as_ref()).await;
        Ok(if own? | others? { Next::After(RECHECK) } else { Next::OnChange })
    }
}

impl Networks {
    /// Queues every namespace if the addresses have changed.
    fn follow_addresses(&self) {
        let current = self.store.addresses();
        if std::mem::replace(&mut *self.addresses.lock(), current.clone()) != current {
            self.store.platform.namespaces.keys().iter().for_each(|namespace| self.queue.add(namespace));
        }
    }

    /// Has the policies that admit too much, or too little, admitted anew. Returns whether there were any.
    async fn narrow_others(&self, namespace: &str, space: Option<&Space>) -> Result<bool, Error> {
        let mut outdated = self.store.policies.in_namespace(namespace);
        outdated.retain(|record| {
            !record.is_own() && (record.is_being_narrowed() || !self.is_settled(space, &record.policy()))
        });
        // Policies that cannot be written must not starve the rest.
        fastrand::shuffle(&mut outdated);
        outdated.truncate(MAX_PATCHES);
        let outcomes = join_all(outdated.iter().map(|record| self.readmit(space, record))).await;
        outcomes.into_iter().collect::<Result<(), Error>>()?;
        Ok(!outdated.is_empty())
    }

    /// Whether admission would leave `policy` as it is.
    fn is_settled(&self, space: Option<&Space>, policy: &Policy) -> bool {
        let written = policy.as_written();
        let Some(space) = space else { return written == *policy };
        narrow(space, written, &|selector| self.store.selects_others(space, selector)).policy == *policy
    }

    /// Sends an empty patch, which Stallage's webhook fills in.
    ///
    /// A change made in admission leaves the field managers as they are. A direct write would make Stallage the
    /// manager of `spec.ingress`, and the owner's next server-side apply would fail with a conflict.
    async fn readmit(&self, space: Option<&Space>, record: &PolicyRecord) -> Result<(), Error> {
        let (cluster, path) = (&self.store.platform.cluster, record.path());
        let settles = async |metadata: &Value| {
            let stored: Value = cluster.merge(&path, &json!({ "metadata": metadata })).send().await?;
            Ok::<_, Error>(self.is_settled(space, &Policy::of(&stored)))
        };
        let mut metadata = json!({});
        let mut outcome = settles(&metadata).await;
        if outcome.as_ref().is_err_and(Error::is_outdated) {
            return outcome.map(drop);
        }
        // kube-apiserver finds the policy invalid if somebody has put nonsense in its record.
        if outcome.as_ref().is_err_and(|error| error.code() == Some(422)) {
            metadata["annotations"] = json!({ keys::NARROWED: null });
            outcome = settles(&metadata).await;
        }
        // The Space's own policies and webhooks must not keep it open, and they skip what is protected.
        let is_hindered = space.is_some() && !matches!(outcome, Ok(true)) && record.protected.is_none();
        if is_hindered {
            metadata["labels"] = json!({ keys::PROTECTED: keys::FOR_ISOLATION });
            outcome = settles(&metadata).await;
        }
        if record.is_being_narrowed() || (is_hindered && outcome.is_ok()) {
            settles(&json!({ "labels": { keys::PROTECTED: null } })).await?;
        }
        if !outcome? {
            let why = "admission left it otherwise than isolation needs: look for a webhook that changes it";
            let resource = "networkpolicies.networking.k8s.io".into();
            return Err(Refusal::forbidden(&resource, &record.identity.name, why).into());
        }
        tracing::info!(path, "brought a NetworkPolicy in line with its namespace's isolation");
        Ok(())
    }
}
