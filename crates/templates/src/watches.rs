//! Caches that start when an instance first needs them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use stallage_platform::{Cache, Queue};

const LIST_PATIENCE: Duration = Duration::from_secs(10);

type Starting<T> = Shared<BoxFuture<'static, Option<Cache<T>>>>;

pub(crate) struct Watches<T>(Mutex<HashMap<String, Starting<T>>>);

impl<T> Default for Watches<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Send + Sync + 'static> Watches<T> {
    /// The cache of `path`, which `start` makes the first time.
    pub(crate) async fn get<F>(&self, path: &str, start: impl FnOnce() -> F) -> Result<Cache<T>, String>
    where
        F: Future<Output = Cache<T>> + Send + 'static,
    {
        // On a task of its own, so that a caller who gives up does not leave it half started.
        let spawn = || tokio::spawn(start()).map(Result::ok).boxed().shared();
        let starting = self.0.lock().entry(path.to_owned()).or_insert_with(spawn).clone();
        let started = tokio::time::timeout(LIST_PATIENCE, starting).await;
        started.ok().flatten().ok_or_else(|| format!("Stallage cannot list {path}"))
    }
}

/// The instances that wait for news of objects that are not their own.
#[derive(Clone, Default)]
pub(crate) struct Interests(Arc<Mutex<HashMap<String, BTreeSet<String>>>>);

impl Interests {
    /// Holds until the next change. Register before reading, so that none is missed.
    pub(crate) fn register(&self, path: &str, instance: &str) {
        self.0.lock().entry(path.to_owned()).or_default().insert(instance.to_owned());
    }

    pub(crate) fn forget(&self, instance: &str) {
        self.0.lock().retain(|_, instances| !(instances.remove(instance) && instances.is_empty()));
    }

    pub(crate) fn wake(&self, path: &str, queue: &Queue) {
        let instances = self.0.lock().remove(path);
        instances.iter().flatten().for_each(|instance| queue.add(instance));
    }
}
