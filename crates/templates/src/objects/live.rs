//! What is known of stored objects: their metadata, which is enough to show drift.
//!
//! Whoever changes or removes a field that Stallage applied takes it out of Stallage's entry in
//! `managedFields`. So a digest of that entry changes with drift, but not with status or added fields.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::value::RawValue;
use stallage_api::keys;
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
        Ok(Self {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            revision,
            holder: annotations.remove(keys::INSTANCE),
            template: annotations.remove(keys::TEMPLATE),
            owners: metadata.owner_references.into_iter().flatten().map(|owner| owner.uid).collect(),
            protected: metadata.labels.is_some_and(|labels| labels.contains_key(keys::PROTECTED)),
            keep: annotations.get(RESOURCE_POLICY).is_some_and(|policy| policy == "keep"),
            applied: annotations.remove(keys::APPLIED).filter(|_| holds_digest).unwrap_or_default(),
            fields: digest(&fields),
            is_half_taken: !updates.is_empty(),
        })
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

/// Watches the templated objects of each kind in use, and queues the instance of one that drifts.
pub(super) struct Tracker {
    cluster: Cluster,
    queue: Queue,
    watches: Watches<Live>,
    pub(super) interests: Interests,
}

impl Tracker {
    pub(super) fn new(cluster: Cluster, queue: Queue) -> Self {
        Self { cluster, queue, watches: Watches::default(), interests: Interests::default() }
    }

    pub(super) async fn cache(&self, served: &Arc<Served>) -> Result<Cache<Live>, String> {
        let collection = served.collection("");
        let start = || {
            let (cluster, queue, interests) =
                (self.cluster.clone(), self.queue.clone(), self.interests.clone());
            let (source, served) =
                (Source::new(collection.clone()).labelled(keys::TEMPLATED), served.clone());
            async move {
                let cache = Cache::start(&cluster, source.metadata_only(), Live::parse, |_| Vec::new()).await;
                cache.subscribe(move |change| {
                    let Some(old) =
                        change.old.filter(|_| change.alters(|live| (&live.uid, &live.applied, &live.fields)))
                    else {
                        return;
                    };
                    interests.wake(&path::item(&served.collection(&old.namespace), &old.name), &queue);
                    if !is_an_update_by_its_instance(change) {
                        old.holder.iter().for_each(|holder| queue.add_after(holder, REPAIR_DELAY));
                    }
                });
                cache
            }
        };
        self.watches.get(&collection, start).await
    }
}

fn is_an_update_by_its_instance(change: &Change<'_, Live>) -> bool {
    change.old.zip(change.new).is_some_and(|(old, new)| {
        old.holder == new.holder && !new.applied.is_empty() && new.applied != old.applied
    })
}
