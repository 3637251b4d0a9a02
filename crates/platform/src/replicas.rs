//! Read-your-writes across replicas.
//!
//! Lists are served from memory, and the next request may reach any replica. So each replica keeps a Lease
//! that says how far its caches have read, and a write returns only once all of them have read it. That
//! needs no network path between replicas, and costs nothing when there is only one.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::lease::{self, Leases};
use crate::{Cache, Change, Error, Revision};

const PREFIX: &str = "stallage-replica-";
const PROGRESS: &str = "stallage.dev/progress";
const HEARTBEAT: Duration = Duration::from_secs(4);
/// How long a write waits to be seen. It has succeeded either way.
const PATIENCE: Duration = Duration::from_secs(2);
/// When the Lease of a replica that was killed is removed.
const FORGET_AFTER: Duration = Duration::from_mins(5);

pub struct Replicas {
    leases: Leases,
    name: String,
    topics: Mutex<BTreeMap<&'static str, Topic>>,
    news: Notify,
    /// Versions of Leases whose holders kept a write waiting. They are not waited for until they write again.
    silent: Mutex<HashSet<String>>,
}

struct Topic {
    position: watch::Receiver<Revision>,
    /// The latest change that another replica may be waiting to hear of.
    awaited: Revision,
}

impl Topic {
    /// How far a replica must have read to know all that is notable up to `revision`.
    fn notable_by(&self, revision: Revision) -> Revision {
        if *self.position.borrow() >= revision { self.awaited.min(revision) } else { revision }
    }
}

impl Replicas {
    pub(crate) fn new(leases: Leases) -> Arc<Self> {
        let name = format!("{PREFIX}{}", crate::random_suffix(10));
        Arc::new(Self {
            leases,
            name,
            topics: Mutex::default(),
            news: Notify::new(),
            silent: Mutex::default(),
        })
    }

    /// Reports the progress of `cache` as `topic`, promptly after each change that is `notable`.
    pub fn share<T: Send + Sync + 'static>(
        self: &Arc<Self>,
        topic: &'static str,
        cache: &Cache<T>,
        notable: fn(&Change<'_, T>) -> bool,
    ) {
        self.topics.lock().insert(topic, Topic { position: cache.positions(), awaited: 0 });
        let replicas = self.clone();
        cache.subscribe(move |change| {
            if notable(change) {
                let mut topics = replicas.topics.lock();
                topics.entry(topic).and_modify(|topic| topic.awaited = topic.awaited.max(change.revision));
                drop(topics);
                if replicas.has_peers() {
                    replicas.news.notify_one();
                }
            }
        });
    }

    pub fn has_peers(&self) -> bool {
        !self.peers().is_empty()
    }

    /// The greatest revision that another replica has said it has read.
    pub fn furthest(&self) -> Revision {
        self.peers().iter().flat_map(|peer| progress_of(peer).into_values()).max().unwrap_or(0)
    }

    /// Waits, briefly at most, until every replica has read each topic up to the given revision.
    pub async fn propagate(&self, writes: &[(&'static str, Revision)]) {
        let deadline = Instant::now() + PATIENCE;
        self.catch_up(writes, deadline).await;
        let writes = self.notable_among(writes);
        let mut changes = self.leases.cache.positions();
        loop {
            let behind: Vec<String> = (self.peers().iter())
                .filter(|peer| !has_read(peer, &writes))
                .filter_map(|peer| peer.resource_version())
                .filter(|version| !self.silent.lock().contains(version))
                .collect();
            if behind.is_empty() {
                return;
            }
            if timeout_at(deadline, changes.changed()).await.is_err() {
                tracing::warn!(replicas = behind.len(), "replicas did not confirm a write in time");
                return *self.silent.lock() = behind.into_iter().collect();
            }
        }
    }

    /// Whether every other replica has said that it has read each topic up to the given revision.
    pub fn have_read(&self, writes: &[(&'static str, Revision)]) -> bool {
        let writes = self.notable_among(writes);
        self.peers().iter().all(|peer| has_read(peer, &writes))
    }

    /// A revision may be that of a later change of status, of which no replica hurries to tell.
    fn notable_among(&self, writes: &[(&'static str, Revision)]) -> Vec<(&'static str, Revision)> {
        let topics = self.topics.lock();
        let notable = |name, revision| topics.get(name).map_or(revision, |topic| topic.notable_by(revision));
        writes.iter().map(|&(name, revision)| (name, notable(name, revision))).collect()
    }

    async fn catch_up(&self, writes: &[(&'static str, Revision)], deadline: Instant) {
        for (topic, revision) in writes {
            let position = self.topics.lock().get(topic).map(|topic| topic.position.clone());
            if let Some(mut position) = position {
                timeout_at(deadline, position.wait_for(|position| position >= revision)).await.ok();
            }
        }
    }

    /// Makes this replica known. It must not serve before.
    pub(crate) async fn announce(&self) -> Result<(), Error> {
        let progress: BTreeMap<_, _> =
            self.topics.lock().iter().map(|(name, t)| (*name, *t.position.borrow())).collect();
        let mut lease = self.leases.held(&self.name);
        lease["metadata"]["annotations"] = json!({ PROGRESS: json!(progress).to_string() });
        self.leases.cluster.apply(&self.leases.path(&self.name), &lease).metadata_only().run().await
    }

    /// Keeps this replica's Lease current until `stopped`, then removes it.
    pub(crate) async fn report(&self, stopped: CancellationToken) {
        let report = async {
            loop {
                timeout(HEARTBEAT, self.news.notified()).await.ok();
                let awaited: Vec<_> =
                    self.topics.lock().iter().map(|(name, topic)| (*name, topic.awaited)).collect();
                self.catch_up(&awaited, Instant::now() + PATIENCE).await;
                if let Err(error) = self.announce().await {
                    tracing::debug!(%error, "cannot renew this replica's Lease");
                }
            }
        };
        let sweep = async {
            loop {
                sleep(HEARTBEAT).await;
                self.forget_the_dead().await;
            }
        };
        stopped.run_until_cancelled(join(report, sweep)).await;
        // If this fails, the Lease expires.
        timeout(PATIENCE, self.leases.cluster.delete(&self.leases.path(&self.name), &json!({})).run())
            .await
            .ok();
    }

    async fn forget_the_dead(&self) {
        for lease in self.others().filter(|lease| !renewed_within(lease, FORGET_AFTER)) {
            let (path, uid) = (self.leases.path(&lease.name_any()), lease.uid().unwrap_or_default());
            // The next heartbeat tries again.
            self.leases.cluster.delete_exactly(&path, &uid).await.ok();
        }
    }

    fn peers(&self) -> Vec<Arc<Lease>> {
        self.others().filter(|lease| renewed_within(lease, lease::DURATION)).collect()
    }

    fn others(&self) -> impl Iterator<Item = Arc<Lease>> {
        let is_other = |name: &str| name.starts_with(PREFIX) && name != self.name;
        self.leases
            .cache
            .all()
            .into_iter()
            .filter(move |lease| lease.metadata.name.as_deref().is_some_and(is_other))
    }
}

fn renewed_within(lease: &Lease, period: Duration) -> bool {
    let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
    renewed.is_some_and(|time| Timestamp::now().duration_since(time.0).as_secs_f64() < period.as_secs_f64())
}

fn progress_of(peer: &Lease) -> BTreeMap<String, Revision> {
    peer.annotations().get(PROGRESS).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

fn has_read(peer: &Lease, writes: &[(&'static str, Revision)]) -> bool {
    let progress = progress_of(peer);
    writes.iter().all(|(topic, revision)| progress.get(*topic).is_none_or(|read| read >= revision))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_waits_only_for_the_notable_changes_up_to_it() {
        for (read, notable, written, expected) in [(9, 9, 9, 9), (9, 4, 8, 4), (9, 9, 6, 6), (5, 4, 8, 8)] {
            let topic = Topic { position: watch::channel(read).1, awaited: notable };
            assert_eq!(topic.notable_by(written), expected, "read {read}, notable {notable}");
        }
    }
}
