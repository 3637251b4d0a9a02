//! Lists and watches, answered from a catalog.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::{StreamExt, stream};
use parking_lot::{Mutex, RwLock};
use stallage_platform::{Permission, Platform, Principal, Revision};
use stallage_serving::rest::{ListQuery, Page, Selection, WatchEvent, WatchQuery, WatchStart, WatchStream};
use stallage_serving::{Caller, Refusal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::catalog::{Catalog, Cursor, Listed, Reader, Sighting, State};
use crate::rbac::Principals;

/// How far apart the events of one moment are taken to arrive, at most.
const SKEW: Duration = Duration::from_millis(250);
/// How long a request waits for a resourceVersion that has not arrived, as in kube-apiserver.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long a version can be watched from, at least, while the journal has room. kube-apiserver allows 75 s.
const HISTORY: Duration = Duration::from_secs(90);
const BOOKMARK_EVERY: Duration = Duration::from_secs(20);
const VERDICT_LIFETIME: Duration = Duration::from_secs(10);
const MAX_VERDICTS: usize = 2000;

pub(crate) struct Index<T> {
    platform: Arc<Platform>,
    catalog: RwLock<Catalog<T>>,
    changed: watch::Sender<()>,
    /// How far each cache behind the catalog has read.
    sources: Vec<watch::Receiver<Revision>>,
    /// The catalog's position [`SKEW`] ago.
    settled: AtomicU64,
    /// The right that reveals everything, if an authorizer other than RBAC grants it.
    oversight: Permission<'static>,
    verdicts: Mutex<HashMap<Caller, (Instant, bool)>>,
}

impl<T: Listed> Index<T> {
    pub(super) fn new(
        platform: &Arc<Platform>,
        sources: Vec<watch::Receiver<Revision>>,
        oversight: Permission<'static>,
    ) -> Arc<Self> {
        let (changed, settled, verdicts) = Default::default();
        let catalog = RwLock::new(Catalog::new());
        Arc::new(Self { platform: platform.clone(), catalog, changed, sources, settled, oversight, verdicts })
    }

    /// Starts the journal, once the catalog is filled.
    pub(super) fn open(self: &Arc<Self>) {
        let position = self.advance();
        self.catalog.write().begin_at(position);
        let index = self.clone();
        tokio::spawn(async move {
            loop {
                let position = index.advance();
                sleep(SKEW).await;
                index.settled.store(position, Relaxed);
            }
        });
        let index = self.clone();
        tokio::spawn(async move {
            loop {
                let position = index.settled.load(Relaxed);
                sleep(HISTORY).await;
                index.catalog.write().forget_before(position);
                index.verdicts.lock().retain(|_, (asked, _)| asked.elapsed() < VERDICT_LIFETIME);
            }
        });
    }

    pub(super) fn file(
        &self,
        names: impl IntoIterator<Item = String>,
        revision: Revision,
        state: impl Fn(&str) -> State<T>,
    ) {
        let states =
            names.into_iter().map(|name| (state(&name), name)).map(|(state, name)| (name, state)).collect();
        self.catalog.write().file(states, revision);
        self.changed.send_replace(());
    }

    pub(super) fn appoint(&self, overseers: &Principals, revision: Revision) {
        self.catalog.write().appoint(overseers, revision);
        self.changed.send_replace(());
    }

    /// The object of this name, if it is listed to `caller`. Being from a cache, `None` proves nothing.
    pub(crate) fn shown_to(&self, caller: &Caller, name: &str) -> Option<Arc<T>> {
        self.catalog.read().shows(&reader(caller, Selection::default()), name)
    }

    pub(crate) async fn list(&self, caller: &Caller, query: ListQuery) -> Result<Page, Refusal> {
        let reader = self.identify(caller, query.selection).await?;
        self.reach(query.not_older_than).await?;
        let (objects, resource_version) = {
            let catalog = self.catalog.read();
            (catalog.list(&reader, query.after.as_deref()), self.resumable(&catalog))
        };
        let remaining = objects.len().saturating_sub(query.limit);
        let items = Box::new(objects.into_iter().take(query.limit).map(|object| object.render()));
        Ok(Page { items, resource_version, remaining })
    }

    pub(crate) async fn watch(
        self: &Arc<Self>,
        caller: &Caller,
        query: WatchQuery,
    ) -> Result<WatchStream, Refusal> {
        let reader = self.identify(caller, query.selection).await?;
        if let WatchStart::Snapshot { not_older_than: revision } | WatchStart::After(revision) = query.start {
            self.reach(revision).await?;
        }
        let catalog = self.catalog.read();
        let (mut cursor, mut snapshot, mut synced) = (catalog.end(), Vec::new(), None);
        match query.start {
            WatchStart::Now => {}
            WatchStart::After(revision) => {
                let too_old =
                    || Refusal::expired(format!("too old resource version: {revision} ({})", catalog.floor));
                cursor = catalog.seek(revision).ok_or_else(too_old)?;
            }
            WatchStart::Snapshot { .. } => {
                snapshot = catalog.list(&reader, None);
                synced = Some(Ok(WatchEvent::Synced(self.resumable(&catalog))));
            }
        }
        let watcher = Watcher {
            index: self.clone(),
            changed: self.changed.subscribe(),
            bookmark_due: Instant::now() + BOOKMARK_EVERY,
            reader,
            cursor,
        };
        let initial = snapshot.into_iter().map(|object| Ok(WatchEvent::Added(object.render()))).chain(synced);
        let changes = stream::unfold(Some(watcher), |watcher| async {
            let mut watcher = watcher?;
            Some(match watcher.next().await {
                Ok(events) => (events, Some(watcher)),
                Err(refusal) => (stream::iter([Err(refusal)]).boxed(), None),
            })
        });
        Ok(stream::iter(initial).chain(changes.flatten()).boxed())
    }

    /// Moves the position past events that changed nothing, and past where a newer replica's journal starts.
    fn advance(&self) -> Revision {
        let read = self.sources.iter().map(|source| *source.borrow());
        let furthest = read.fold(self.platform.replicas.furthest(), Revision::max);
        let mut catalog = self.catalog.write();
        catalog.position = catalog.position.max(furthest);
        catalog.position
    }

    async fn reach(&self, revision: Revision) -> Result<(), Refusal> {
        let deadline = Instant::now() + PATIENCE;
        while self.catalog.read().position < revision && self.advance() < revision {
            if Instant::now() >= deadline {
                return Err(Refusal::version_too_large(revision, self.advance()));
            }
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// A version from which a watch misses nothing. Another replica may have had the latest events in another
    /// order, so if there is one, the version is from before those.
    fn resumable(&self, catalog: &Catalog<T>) -> Revision {
        if self.platform.replicas.has_peers() {
            self.settled.load(Relaxed).max(catalog.floor)
        } else {
            catalog.position
        }
    }

    async fn identify(&self, caller: &Caller, selection: Selection) -> Result<Reader, Refusal> {
        let mut reader = reader(caller, selection);
        reader.privileged = reader.privileged || self.oversees_outside_rbac(caller).await?;
        Ok(reader)
    }

    async fn oversees_outside_rbac(&self, caller: &Caller) -> Result<bool, Refusal> {
        let fresh = |(asked, _): &(Instant, bool)| asked.elapsed() < VERDICT_LIFETIME;
        if let Some((_, verdict)) = self.verdicts.lock().get(caller).copied().filter(fresh) {
            return Ok(verdict);
        }
        let verdict =
            self.platform.cluster.authorize(caller, self.oversight).await?.is_granted_outside_rbac();
        let mut verdicts = self.verdicts.lock();
        if verdicts.len() >= MAX_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(caller.clone(), (Instant::now(), verdict));
        Ok(verdict)
    }
}

fn reader(caller: &Caller, selection: Selection) -> Reader {
    let privileged = caller.groups.iter().any(|group| group == "system:masters");
    Reader { principals: Principal::all_of(caller).collect(), privileged, selection }
}

/// One open watch. It holds a cursor and no buffer, so a client that stops reading costs the others nothing.
struct Watcher<T> {
    index: Arc<Index<T>>,
    changed: watch::Receiver<()>,
    reader: Reader,
    cursor: Cursor,
    bookmark_due: Instant,
}

impl<T: Listed> Watcher<T> {
    /// Waits until there is something to send.
    async fn next(&mut self) -> Result<WatchStream, Refusal> {
        loop {
            let (sightings, version) = {
                let catalog = self.index.catalog.read();
                let due = Instant::now() >= self.bookmark_due;
                (catalog.read(&self.reader, &mut self.cursor), due.then(|| self.index.resumable(&catalog)))
            };
            let sightings = sightings
                .ok_or_else(|| Refusal::expired("the watch has fallen too far behind: list again"))?;
            if version.is_some() {
                self.bookmark_due = Instant::now() + BOOKMARK_EVERY;
            }
            if version.is_some() || !sightings.is_empty() {
                let events = sightings.into_iter().map(event).chain(version.map(WatchEvent::Bookmark));
                return Ok(stream::iter(events.map(Ok)).boxed());
            }
            timeout_at(self.bookmark_due, self.changed.changed()).await.ok();
        }
    }
}

fn event<T: Listed>(sighting: Sighting<T>) -> WatchEvent {
    match sighting {
        Sighting::Added(object) => WatchEvent::Added(object.render()),
        Sighting::Modified(object) => WatchEvent::Modified(object.render()),
        Sighting::Lost(object) => WatchEvent::Deleted(object.render()),
        Sighting::Deleted(object, revision) => {
            let mut object = object.render();
            object["metadata"]["resourceVersion"] = revision.to_string().into();
            WatchEvent::Deleted(object)
        }
    }
}
