//! The status of a policy that Stallage has not loaded.

use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use kube::Resource;
use kube::core::{ObjectMeta, PartialObjectMetaExt};
use serde::Deserialize;
use stallage_api::policy::{AccountPolicy, PolicyStatus, SpacePolicy};
use stallage_platform::status::{self, Finding};
use stallage_platform::{Cluster, Controller, Error, Next, Queue, Reconciler, Term, Unread, path};

use crate::store::Store;

pub(super) fn controller(store: &Arc<Store>) -> Controller {
    let queue = Queue::default();
    for cache in [&store.account_policies, &store.space_policies] {
        let keys = queue.clone();
        cache.subscribe_unread(move |key| keys.add(key));
    }
    Controller::new("unread-policies", 1, queue, Arc::new(Reporter(store.clone())))
}

struct Reporter(Arc<Store>);

#[async_trait]
impl Reconciler for Reporter {
    fn begin(&self, _: &Term) -> Vec<String> {
        [self.0.account_policies.unread_keys(), self.0.space_policies.unread_keys()].concat()
    }

    async fn reconcile(&self, key: &str) -> Result<Next, Error> {
        let cluster = &self.0.platform.cluster;
        if let Err(unread) = self.0.account_policies.read(key) {
            report::<AccountPolicy>(cluster, &path::of::<AccountPolicy>(key), &unread).await?;
        } else if let (Err(unread), Some((namespace, name))) =
            (self.0.space_policies.read(key), key.split_once('/'))
        {
            let path = path::item(&path::within::<SpacePolicy>(namespace), name);
            report::<SpacePolicy>(cluster, &path, &unread).await?;
        }
        Ok(Next::OnChange)
    }
}

async fn report<K: Resource<DynamicType = ()>>(
    cluster: &Cluster,
    path: &str,
    unread: &Unread,
) -> Result<(), Error> {
    #[derive(Deserialize)]
    struct Stored {
        metadata: Metadata,
        #[serde(default)]
        status: PolicyStatus,
    }
    // Not `ObjectMeta`, which would parse `managedFields`.
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Metadata {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
    }

    let Some(Stored { metadata, status: old }) = cluster.get(path).optional().await? else { return Ok(()) };
    let Metadata { name, namespace, uid, resource_version, generation } = metadata;
    let finding = Finding::not_ready("NotLoaded", unread.to_string());
    let mut new = PolicyStatus::default();
    new.conditions = status::conditions(&old.conditions, vec![finding], generation, Timestamp::now());
    new.observed_generation = generation;
    let metadata = ObjectMeta { name, namespace, uid, resource_version, ..ObjectMeta::default() };
    status::report(cluster, &metadata.into_request_partial::<K>(), &old, &new).await
}
