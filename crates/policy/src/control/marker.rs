//! Labelling each PersistentVolume with the first Account to use it, while some policy keeps volumes apart.

use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::PersistentVolume;
use serde_json::json;
use stallage_api::keys;
use stallage_platform::watch::Source;
use stallage_platform::{Cache, Controller, Error, Next, Queue, Reconciler, Term, path};
use tokio::sync::OnceCell;

use crate::store::Store;
use crate::volumes::Volume;

/// The key that stands for every volume. No volume has this name.
const ALL: &str = "*";

pub(super) fn controller(store: &Arc<Store>) -> Controller {
    let queue = Queue::default();
    let marker = Arc::new(Marker { store: store.clone(), queue: queue.clone(), volumes: OnceCell::new() });
    let keys = queue.clone();
    store.subscribe(move |record| {
        if record.policy.as_ref().is_ok_and(|policy| policy.keeps_volumes_apart()) {
            keys.add(ALL);
        }
    });
    let listener = marker.clone();
    store.platform.namespaces.subscribe(move |change| {
        if let (Some(volumes), Some(namespace)) = (listener.volumes.get(), change.new)
            && change.alters(|namespace| &namespace.account)
        {
            volumes.find(&namespace.name).iter().for_each(|volume| listener.queue.add(&volume.name));
        }
    });
    Controller::new("volumes", 2, queue, marker)
}

struct Marker {
    store: Arc<Store>,
    queue: Queue,
    /// Indexed by the namespace of the claim, and not watched until needed.
    volumes: OnceCell<Cache<Volume>>,
}

impl Marker {
    async fn watch(&self) -> Cache<Volume> {
        let source = Source::new(path::all::<PersistentVolume>());
        let claimed_in = |volume: &Volume| Vec::from_iter(volume.claimed_in.clone());
        let volumes = Cache::start(&self.store.platform.cluster, source, Volume::parse, claimed_in).await;
        let keys = self.queue.clone();
        volumes.subscribe(move |change| change.new.iter().for_each(|volume| keys.add(&volume.name)));
        volumes
    }
}

#[async_trait]
impl Reconciler for Marker {
    fn begin(&self, _: &Term) -> Vec<String> {
        vec![ALL.into()]
    }

    async fn reconcile(&self, name: &str) -> Result<Next, Error> {
        if !self.store.set.read().all().any(|policy| policy.keeps_volumes_apart()) {
            return Ok(Next::OnChange);
        }
        let (platform, volumes) = (&self.store.platform, self.volumes.get_or_init(|| self.watch()).await);
        if name == ALL {
            volumes.keys().iter().for_each(|name| self.queue.add(name));
        }
        if let Some(volume) = volumes.get(name).filter(|volume| volume.used_by.is_none())
            && let Some(namespace) = volume.claimed_in.as_ref().and_then(|name| platform.namespaces.get(name))
            && let Some(account) = &namespace.account
        {
            let patch = json!({ "metadata": { "resourceVersion": volume.revision, "labels": { keys::USED_BY: account } } });
            platform.cluster.merge(&path::of::<PersistentVolume>(name), &patch).metadata_only().run().await?;
        }
        Ok(Next::OnChange)
    }
}
