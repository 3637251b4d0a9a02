//! The policies that this replica knows, and what it needs to know of the cluster to apply them.

use std::sync::Arc;

use kube::Resource;
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use stallage_api::FieldError;
use stallage_api::policy::{AccountPolicy, PolicyStatus, SpacePolicy};
use stallage_platform::watch::Source;
use stallage_platform::{
    AccountRecord, Cache, Change, Error, NamespaceRecord, Platform, Revision, cache_key, path, revision_in,
};

use crate::decide::{Labels, Place, Policy, PolicyId, PolicySet, Rules};
use crate::hosts::Hosts;

pub(crate) struct Store {
    pub(crate) platform: Arc<Platform>,
    pub(crate) account_policies: Cache<Record>,
    pub(crate) space_policies: Cache<Record>,
    /// The valid policies of both caches. It is updated before any other listener of theirs runs.
    pub(crate) set: RwLock<PolicySet>,
    pub(crate) hosts: Arc<Hosts>,
}

/// A stored policy of either kind.
pub(crate) struct Record {
    pub(crate) id: PolicyId,
    pub(crate) uid: String,
    pub(crate) generation: i64,
    pub(crate) revision: Revision,
    pub(crate) status: PolicyStatus,
    pub(crate) policy: Result<Arc<Policy>, Vec<FieldError>>,
}

impl Record {
    fn parse<K>(object: &RawValue, status: fn(&mut K) -> Option<PolicyStatus>) -> serde_json::Result<Self>
    where
        K: Resource + DeserializeOwned + TryInto<Policy, Error = Vec<FieldError>>,
    {
        let mut object: K = serde_json::from_str(object.get())?;
        let status = status(&mut object).unwrap_or_default();
        let metadata = object.meta();
        Ok(Self {
            id: PolicyId {
                namespace: metadata.namespace.clone(),
                name: metadata.name.clone().unwrap_or_default(),
            },
            uid: metadata.uid.clone().unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            revision: revision_in(metadata),
            status,
            policy: object.try_into().map(Arc::new),
        })
    }

    /// Its key in its cache, and in the queue of the controller that reports on it.
    pub(crate) fn key(&self) -> String {
        let PolicyId { namespace, name } = &self.id;
        cache_key(namespace.as_deref().unwrap_or_default(), name)
    }

    /// The topic under which replicas tell each other how far they have read its kind.
    pub(crate) fn topic(&self) -> &'static str {
        if self.id.is_tenants() { SPACE_POLICIES } else { ACCOUNT_POLICIES }
    }

    pub(crate) fn is_redefined(change: &Change<'_, Self>) -> bool {
        change.alters(|record| (&record.uid, record.generation))
    }
}

const ACCOUNT_POLICIES: &str = "accountpolicies";
const SPACE_POLICIES: &str = "spacepolicies";

impl Store {
    pub(crate) async fn start(platform: &Arc<Platform>) -> Arc<Self> {
        let (account_policies, space_policies) = tokio::join!(
            Cache::start(
                &platform.cluster,
                Source::new(path::all::<AccountPolicy>()),
                |object| Record::parse(object, |policy: &mut AccountPolicy| policy.status.take()),
                |_| Vec::new(),
            ),
            Cache::start(
                &platform.cluster,
                Source::new(path::all::<SpacePolicy>()),
                |object| Record::parse(object, |policy: &mut SpacePolicy| policy.status.take()),
                |_| Vec::new(),
            ),
        );
        let (set, hosts) = (RwLock::default(), Hosts::new(platform.cluster.clone()));
        let store =
            Arc::new(Self { platform: platform.clone(), account_policies, space_policies, set, hosts });
        for (topic, cache) in
            [(ACCOUNT_POLICIES, &store.account_policies), (SPACE_POLICIES, &store.space_policies)]
        {
            let listener = store.clone();
            cache.subscribe(move |change| {
                if Record::is_redefined(change) {
                    let mut set = listener.set.write();
                    change.old.iter().for_each(|old| set.remove(&old.id));
                    change.new.iter().for_each(|new| listener.adopt(&mut set, new));
                }
            });
            // Read under the lock, so that no change can come between reading a record and adopting it.
            let mut set = store.set.write();
            cache.all().iter().for_each(|record| store.adopt(&mut set, record));
            drop(set);
            platform.replicas.share(topic, cache, Record::is_redefined);
        }
        store
    }

    fn adopt(&self, set: &mut PolicySet, record: &Record) {
        let Ok(policy) = &record.policy else { return };
        set.insert(policy.clone());
        if policy.keeps_hosts_apart() {
            self.hosts.follow();
        }
    }

    pub(crate) fn get(&self, key: &str) -> Option<Arc<Record>> {
        if key.contains('/') { self.space_policies.get(key) } else { self.account_policies.get(key) }
    }

    pub(crate) fn records(&self) -> Vec<Arc<Record>> {
        [self.account_policies.all(), self.space_policies.all()].concat()
    }

    /// Calls `listener` with the old and the new record whenever a policy comes, goes or changes its spec.
    pub(crate) fn subscribe(&self, listener: impl Fn(&Record) + Clone + Send + Sync + 'static) {
        for cache in [&self.account_policies, &self.space_policies] {
            let listener = listener.clone();
            cache.subscribe(move |change| {
                if Record::is_redefined(change) {
                    change.both().for_each(|record| listener(record));
                }
            });
        }
    }

    /// A namespace as the caches show it.
    pub(crate) fn cached(&self, namespace: Arc<NamespaceRecord>) -> Site {
        Site {
            account: namespace.account.as_ref().and_then(|name| self.platform.accounts.get(name)),
            namespace,
        }
    }

    /// Looks up a namespace. Only an owner is believed from the cache: the lack of one would skip every rule.
    pub(crate) async fn locate(&self, name: &str) -> Result<Option<Site>, Error> {
        let namespace = match self.platform.namespaces.get(name).filter(|cached| cached.account.is_some()) {
            Some(cached) => Some(cached),
            None => self.platform.read_namespace(name).await?.map(Arc::new),
        };
        let Some(mut site) = namespace.map(|namespace| self.cached(namespace)) else { return Ok(None) };
        if let (Some(account), None) = (&site.namespace.account, &site.account) {
            site.account = self.platform.read_account(account).await?.map(Arc::new);
        }
        Ok(Some(site))
    }

    pub(crate) fn rules<'a>(&self, site: &'a Site) -> Rules<'a> {
        self.set.read().rules(site.place())
    }

    /// The Spaces that `policy` binds.
    pub(crate) fn spaces_of(&self, policy: &Policy) -> Vec<Site> {
        let namespaces = &self.platform.namespaces;
        let candidates = match &policy.id.namespace {
            Some(namespace) => Vec::from_iter(namespaces.get(namespace)),
            None if policy.accounts.is_empty() => namespaces.all(),
            None => policy.accounts.iter().flat_map(|account| namespaces.find(account)).collect(),
        };
        let owned = candidates.into_iter().filter(|namespace| namespace.account.is_some());
        owned.map(|namespace| self.cached(namespace)).filter(|site| policy.binds(&site.place())).collect()
    }
}

/// A namespace, and its Account if that exists.
pub(crate) struct Site {
    pub(crate) namespace: Arc<NamespaceRecord>,
    pub(crate) account: Option<Arc<AccountRecord>>,
}

impl Site {
    pub(crate) fn place(&self) -> Place<'_> {
        Place {
            namespace: &self.namespace.name,
            namespace_labels: &self.namespace.labels,
            account: self.namespace.account.as_deref(),
            account_labels: self.account.as_deref().map_or(&NO_LABELS, labels_of),
        }
    }
}

static NO_LABELS: Labels = Labels::new();

pub(crate) fn labels_of(account: &AccountRecord) -> &Labels {
    account.metadata.labels.as_ref().unwrap_or(&NO_LABELS)
}
