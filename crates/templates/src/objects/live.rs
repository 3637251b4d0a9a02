//! What is known of stored objects: their metadata, which is enough to show drift.
//!
//! Whoever changes or removes a field that Stallage applied takes it out of Stallage's entry in
//! `managedFields`. So a digest of that entry changes with drift, but not with status or added fields.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use stallage_api::{Syntax, keys};
use stallage_platform::install::digest;
use stallage_platform::watch::Source;
use stallage_platform::{Cache, Call, Change, Cluster, Error, Queue, Revision, path, revision_in};

use super::FIELD_MANAGER;
use super::wanted::RESOURCE_POLICY;
use crate::discovery::Served;
use crate::watches::{Interests, Watches};

/// Spaces out the repairs when another controller keeps changing a field back.
const REPAIR_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, Default)]
pub(super) struct Live {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) revision: Revision,
    /// The key of the instance that it is marked as belonging to.
    pub(super) holder: Option<String>,
    pub(super) template: Option<String>,
    /// The UIDs of its owners.
    pub(super) owners: Vec<String>,
    /// Those of its owners that are neither a Template nor an instance.
    pub(super) foreign_owners: Vec<OwnerReference>,
    pub(super) protected: bool,
    pub(super) keep: bool,
    /// The digest of the manifest that Stallage applied, unless someone else has written it since.
    pub(super) applied: String,
    /// A digest of the fields that Stallage holds.
    pub(super) fields: String,
    /// Whether a replacement has left fields that do not count as applied yet.
    pub(super) is_half_taken: bool,
}

impl Live {
    fn parse(object: &RawValue) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Object {
            metadata: ObjectMeta,
        }
        let Object { metadata } = serde_json::from_str(object.get())?;
        let revision = revision_in(&metadata);
        let mut annotations = metadata.annotations.unwrap_or_default();
        let ours = metadata
            .managed_fields
            .into_iter()
            .flatten()
            .filter(|entry| entry.manager.as_deref() == Some(FIELD_MANAGER));
        let (mut applies, updates): (Vec<_>, Vec<_>) =
            ours.partition(|entry| entry.operation.as_deref() == Some("Apply"));
        let entry = applies.pop();
        let fields = entry.and_then(|entry| entry.fields_v1).map(|fields| fields.0).unwrap_or_default();
        let holds_digest = fields["f:metadata"]["f:annotations"][format!("f:{}", keys::APPLIED)].is_object();
        let owners = metadata.owner_references.unwrap_or_default();
        Ok(Self {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            revision,
            holder: annotations.remove(keys::INSTANCE),
            template: annotations.remove(keys::TEMPLATE),
            owners: owners.iter().map(|owner| owner.uid.clone()).collect(),
            foreign_owners: owners.into_iter().filter(|owner| !is_template_or_instance(owner)).collect(),
            protected: metadata.labels.is_some_and(|labels| labels.contains_key(keys::PROTECTED)),
            keep: annotations.get(RESOURCE_POLICY).is_some_and(|policy| policy == "keep"),
            applied: annotations.remove(keys::APPLIED).filter(|_| holds_digest).unwrap_or_default(),
            fields: digest(&fields),
            is_half_taken: !updates.is_empty(),
        })
    }

    pub(super) fn path(&self, served: &Served) -> String {
        path::item(&served.collection(&self.namespace), &self.name)
    }

    /// The metadata that confines a write to this version.
    pub(super) fn version(&self) -> Value {
        json!({ "uid": self.uid, "resourceVersion": self.revision.to_string() })
    }

    /// Whether a Template or an instance owns it.
    pub(super) fn has_own_owner(&self) -> bool {
        self.owners.len() > self.foreign_owners.len()
    }

    /// The key of its instance, if that is in another namespace. A tenant can write any text there.
    pub(super) fn outside_holder(&self) -> Option<&str> {
        let holder = self.holder.as_deref()?;
        let (namespace, name) = holder.split_once('/')?;
        (namespace != self.namespace
            && Syntax::DnsLabel.accepts(namespace)
            && Syntax::DnsSubdomain.accepts(name))
        .then_some(holder)
    }

    /// An outside object is indexed by the key of its instance, and by the namespace of that.
    fn index_terms(&self) -> Vec<String> {
        let holder = self.outside_holder();
        let namespace = holder.and_then(|holder| holder.split('/').next());
        holder.into_iter().chain(namespace).map(str::to_owned).collect()
    }

    /// The objects that `call` lists.
    pub(super) async fn list(call: Call<'_>) -> Result<Vec<Self>, Error> {
        #[derive(Deserialize)]
        struct List {
            items: Option<Vec<Box<RawValue>>>,
        }
        let List { items } = call.metadata_of_each().send().await?;
        Ok(items.into_iter().flatten().map(|object| Self::parse(&object)).collect::<Result<_, _>>()?)
    }

    /// The object that `call` returns.
    pub(super) async fn after(call: Call<'_>) -> Result<Self, Error> {
        Ok(Self::parse(&call.metadata_only().send::<Box<RawValue>>().await?)?)
    }

    /// A consistent read.
    pub(super) async fn read(cluster: &Cluster, path: &str) -> Result<Option<Self>, Error> {
        match Self::after(cluster.get(path)).await {
            Err(error) if error.code() == Some(404) => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}

fn is_template_or_instance(owner: &OwnerReference) -> bool {
    owner.api_version.starts_with("config.kiosk.sh/")
        && matches!(owner.kind.as_str(), "Template" | "TemplateInstance")
}

/// The caches that have been listed.
type Started = Vec<(Arc<Served>, Cache<Live>)>;

/// Watches the templated objects of each kind in use. It queues the instance of one that drifts, and of one that
/// turns up outside the instance's namespace.
pub(super) struct Tracker {
    cluster: Cluster,
    queue: Queue,
    watches: Watches<Live>,
    started: Arc<Mutex<Started>>,
    pub(super) interests: Interests,
}

impl Tracker {
    pub(super) fn new(cluster: Cluster, queue: Queue) -> Self {
        Self {
            cluster,
            queue,
            watches: Watches::default(),
            started: Arc::default(),
            interests: Interests::default(),
        }
    }

    /// The objects outside the namespace of the instance with this key, or of the instances in this namespace.
    pub(super) fn outside(&self, holder: &str) -> Vec<(Arc<Served>, Arc<Live>)> {
        let started = self.started.lock();
        let of_kinds = started.iter().map(|(served, cache)| (served, cache.find(holder)));
        of_kinds.flat_map(|(served, found)| found.into_iter().map(|live| (served.clone(), live))).collect()
    }

    pub(super) fn outside_holders(&self) -> Vec<String> {
        self.started.lock().iter().flat_map(|(_, cache)| outside_holders(cache)).collect()
    }

    pub(super) async fn cache(&self, served: &Arc<Served>) -> Result<Cache<Live>, String> {
        let collection = served.collection("");
        let start = || {
            let (cluster, queue, interests) =
                (self.cluster.clone(), self.queue.clone(), self.interests.clone());
            let (source, served) =
                (Source::new(collection.clone()).labelled(keys::TEMPLATED), served.clone());
            let started = self.started.clone();
            async move {
                let cache =
                    Cache::start(&cluster, source.metadata_only(), Live::parse, Live::index_terms).await;
                started.lock().push((served.clone(), cache.clone()));
                let holders = queue.clone();
                cache.subscribe(move |change| {
                    // Its instance may have gone before the watch showed it.
                    if let Some(holder) = change.new.and_then(|new| new.outside_holder())
                        && change.alters(|live| &live.holder)
                    {
                        queue.add_after(holder, REPAIR_DELAY);
                    }
                    let Some(old) =
                        change.old.filter(|_| change.alters(|live| (&live.uid, &live.applied, &live.fields)))
                    else {
                        return;
                    };
                    interests.wake(&old.path(&served), &queue);
                    if !is_an_update_by_its_instance(change) {
                        old.holder.iter().for_each(|holder| queue.add_after(holder, REPAIR_DELAY));
                    }
                });
                outside_holders(&cache).iter().for_each(|holder| holders.add(holder));
                cache
            }
        };
        self.watches.get(&collection, start).await
    }
}

fn outside_holders(cache: &Cache<Live>) -> Vec<String> {
    cache.all().iter().filter_map(|live| live.outside_holder().map(str::to_owned)).collect()
}

fn is_an_update_by_its_instance(change: &Change<'_, Live>) -> bool {
    change.old.zip(change.new).is_some_and(|(old, new)| {
        old.holder == new.holder && !new.applied.is_empty() && new.applied != old.applied
    })
}
