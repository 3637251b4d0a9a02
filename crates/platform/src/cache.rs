//! A collection kept in memory, as records that hold only what Stallage needs of each object.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use serde_json::value::RawValue;
use tokio::sync::watch;

use crate::watch::{Event, Source, follow};
use crate::{Cluster, Revision};

const ECHO_PATIENCE: Duration = Duration::from_secs(2);

/// One object's record changed. The cache already shows the new state.
pub struct Change<'a, T> {
    pub old: Option<&'a Arc<T>>,
    pub new: Option<&'a Arc<T>>,
    pub revision: Revision,
}

impl<'a, T> Change<'a, T> {
    /// The old record and the new one, as far as they exist.
    pub fn both(&self) -> impl Iterator<Item = &'a Arc<T>> + use<'a, T> {
        self.old.into_iter().chain(self.new)
    }

    /// The new record, or the old one if the object has gone.
    pub fn subject(&self) -> Option<&'a Arc<T>> {
        self.new.or(self.old)
    }

    /// Whether the object came or went, or `aspect` of it changed.
    pub fn alters<A: PartialEq>(&self, aspect: impl Fn(&'a T) -> A) -> bool {
        self.old.map(|old| aspect(old)) != self.new.map(|new| aspect(new))
    }
}

type Listener<T> = Box<dyn Fn(&Change<'_, T>) + Send + Sync>;

/// `namespace/name`, or the name of an object that is in no namespace.
pub fn cache_key(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.into() } else { format!("{namespace}/{name}") }
}

/// Records by [`cache_key`], with one secondary index.
pub struct Cache<T>(Arc<Shared<T>>);

struct Shared<T> {
    contents: RwLock<Contents<T>>,
    listeners: RwLock<Vec<Listener<T>>>,
    /// Advances only after the listeners have run, so what they derive is at least this recent too.
    position: watch::Sender<Revision>,
}

struct Contents<T> {
    records: BTreeMap<String, (Revision, Arc<T>)>,
    index: HashMap<String, BTreeSet<String>>,
    index_terms: fn(&T) -> Vec<String>,
}

impl<T> Clone for Cache<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + Sync + 'static> Cache<T> {
    /// Follows `source` for the life of the process, and returns once it has been listed.
    pub async fn start(
        cluster: &Cluster,
        source: Source,
        project: impl Fn(&RawValue) -> serde_json::Result<T> + Send + Sync + 'static,
        index_terms: fn(&T) -> Vec<String>,
    ) -> Self {
        let contents = Contents { records: BTreeMap::new(), index: HashMap::new(), index_terms };
        let cache = Self(Arc::new(Shared {
            contents: RwLock::new(contents),
            listeners: RwLock::default(),
            position: watch::Sender::new(0),
        }));
        let (cluster, filling) = (cluster.clone(), cache.clone());
        tokio::spawn(async move {
            let mut unlisted = None;
            loop {
                follow(&cluster, &source, &mut |event| filling.absorb(event, &project, &mut unlisted)).await;
                tracing::debug!(path = source.path, "resource is not served; waiting for it");
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        });
        cache.reached(1).await;
        cache
    }

    /// Calls `listener` on every later change. It runs on the watch's task, so it must not block.
    pub fn subscribe(&self, listener: impl Fn(&Change<'_, T>) + Send + Sync + 'static) {
        self.0.listeners.write().push(Box::new(listener));
    }

    pub fn get(&self, key: &str) -> Option<Arc<T>> {
        self.0.contents.read().records.get(key).map(|(_, record)| record.clone())
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.contents.read().records.values().map(|(_, record)| record.clone()).collect()
    }

    pub fn keys(&self) -> Vec<String> {
        self.0.contents.read().records.keys().cloned().collect()
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<Arc<T>> {
        // '0' is the character after '/'.
        let keys = format!("{namespace}/")..format!("{namespace}0");
        self.0.contents.read().records.range(keys).map(|(_, (_, record))| record.clone()).collect()
    }

    /// The records indexed under `term`, in order of key.
    pub fn find(&self, term: &str) -> Vec<Arc<T>> {
        let contents = self.0.contents.read();
        let keys = contents.index.get(term).into_iter().flatten();
        keys.filter_map(|key| contents.records.get(key)).map(|(_, record)| record.clone()).collect()
    }

    /// How many records are indexed under `term`.
    pub fn count(&self, term: &str) -> usize {
        self.0.contents.read().index.get(term).map_or(0, BTreeSet::len)
    }

    /// The revision up to which the cache, and whatever its listeners derive, is complete.
    pub fn position(&self) -> Revision {
        *self.0.position.borrow()
    }

    /// Waits until [`Self::position`] is at least `revision`.
    pub async fn reached(&self, revision: Revision) {
        // The sender lives as long as `self`, so this cannot fail.
        self.positions().wait_for(|position| *position >= revision).await.ok();
    }

    /// Waits, briefly at most, until the record of `key` is newer than revision `before`, or gone.
    ///
    /// A controller that has written a status calls this, since its next write is a difference from the record.
    pub async fn await_write(&self, key: &str, before: Revision) {
        let shows =
            |_: &Revision| self.0.contents.read().records.get(key).is_none_or(|(now, _)| *now > before);
        tokio::time::timeout(ECHO_PATIENCE, self.positions().wait_for(shows)).await.ok();
    }

    pub fn positions(&self) -> watch::Receiver<Revision> {
        self.0.position.subscribe()
    }

    fn absorb(
        &self,
        event: Event<'_>,
        project: &dyn Fn(&RawValue) -> serde_json::Result<T>,
        unlisted: &mut Option<HashSet<String>>,
    ) {
        let position = match event {
            Event::Listing => return *unlisted = Some(self.keys().into_iter().collect()),
            Event::Put(identity, object) => {
                let key = cache_key(&identity.namespace, &identity.name);
                unlisted.as_mut().map(|keys| keys.remove(&key));
                let known = self.0.contents.read().records.get(&key).map(|(revision, _)| *revision);
                if known != Some(identity.revision) {
                    match project(object) {
                        Ok(record) => self.change(&key, Some(&Arc::new(record)), identity.revision),
                        Err(error) => {
                            tracing::warn!(key, error = %crate::Error::from(error), "ignoring an object");
                        }
                    }
                }
                identity.revision
            }
            Event::Deleted(identity) => {
                self.change(&cache_key(&identity.namespace, &identity.name), None, identity.revision);
                identity.revision
            }
            Event::Listed(revision) => {
                unlisted.take().into_iter().flatten().for_each(|key| self.change(&key, None, revision));
                revision
            }
            Event::Bookmark(revision) => revision,
        };
        // A list is not in order of revision: it says nothing of the position until it ends.
        if unlisted.is_none() {
            self.0.position.send_replace(position);
        }
    }

    fn change(&self, key: &str, new: Option<&Arc<T>>, revision: Revision) {
        let old = self.0.contents.write().replace(key, new, revision);
        let change = Change { old: old.as_ref(), new, revision };
        self.0.listeners.read().iter().for_each(|listener| listener(&change));
    }
}

impl<T> Contents<T> {
    fn replace(&mut self, key: &str, new: Option<&Arc<T>>, revision: Revision) -> Option<Arc<T>> {
        let old = self.records.remove(key).map(|(_, old)| old);
        for term in old.iter().flat_map(|old| (self.index_terms)(old)) {
            if self.index.get_mut(&term).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.index.remove(&term);
            }
        }
        if let Some(new) = new {
            for term in (self.index_terms)(new) {
                self.index.entry(term).or_default().insert(key.to_owned());
            }
            self.records.insert(key.to_owned(), (revision, new.clone()));
        }
        old
    }
}
