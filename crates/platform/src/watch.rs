//! List and watch, with the position made visible.
//!
//! kube's watcher hides the resourceVersion of lists and bookmarks. The ledger and the views need it, to say
//! how far their knowledge reaches.

mod page;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures::{AsyncBufReadExt, StreamExt};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use stallage_serving::Refusal;

use crate::{Call, Cluster, Error, Revision};

const PAGE_SIZE: &str = "250";
const WATCH_SECONDS: u64 = 290;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(2);

/// A collection to follow.
#[derive(Clone, Debug, Default)]
pub struct Source {
    pub path: String,
    pub label_selector: String,
    pub field_selector: String,
    pub metadata_only: bool,
}

impl Source {
    pub fn new(path: String) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn labelled(self, selector: &str) -> Self {
        Self { label_selector: selector.into(), ..self }
    }

    pub fn named(self, name: &str) -> Self {
        Self { field_selector: format!("metadata.name={name}"), ..self }
    }

    pub fn metadata_only(self) -> Self {
        Self { metadata_only: true, ..self }
    }

    fn request<'a>(&self, cluster: &'a Cluster) -> Call<'a> {
        cluster
            .get(&self.path)
            .query("labelSelector", &self.label_selector)
            .query("fieldSelector", &self.field_selector)
    }
}

/// What identifies one version of an object.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Identity {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    #[serde(rename = "resourceVersion", deserialize_with = "revision")]
    pub revision: Revision,
}

impl Identity {
    pub fn of(object: &RawValue) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Identity,
        }
        serde_json::from_str(object.get()).map(|object: Object| object.metadata)
    }
}

fn revision<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Revision, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
}

pub enum Event<'a> {
    /// A consistent list starts. What it does not [`Event::Put`] is gone.
    Listing,
    Put(Identity, &'a RawValue),
    Deleted(Identity),
    /// The list is complete.
    Listed(Revision),
    /// Nothing else has happened up to here.
    Bookmark(Revision),
}

/// Reports `source` to `sink` through every outage. Returns only when the resource is not served.
pub async fn follow(cluster: &Cluster, source: &Source, sink: &mut (dyn FnMut(Event<'_>) + Send)) {
    let outage = Outage { outages: &cluster.outages, path: &source.path };
    let mut position = None;
    let mut pause = FIRST_RETRY;
    loop {
        let outcome = match &mut position {
            None => list(cluster, source, sink).await.map(|revision| position = Some(revision)),
            Some(position) => watch(cluster, source, position, &outage, sink).await,
        };
        match outcome {
            Ok(()) => pause = FIRST_RETRY,
            Err(error) if error.code() == Some(404) => return,
            Err(error) => {
                // Too old to resume, or too new because etcd was restored.
                if matches!(error.code(), Some(410 | 504)) {
                    position = None;
                }
                if error.code() != Some(410) && outage.begin() {
                    tracing::warn!(path = source.path, %error, "watch interrupted; retrying");
                }
                tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
                pause = (pause * 2).min(LAST_RETRY);
            }
        }
    }
}

/// Reports one consistent list of `source` to `sink`, and returns its revision. It holds one object at a time.
pub async fn list(
    cluster: &Cluster,
    source: &Source,
    sink: &mut (dyn FnMut(Event<'_>) + Send),
) -> Result<Revision, Error> {
    sink(Event::Listing);
    let mut next = String::new();
    loop {
        let mut call = source.request(cluster).query("limit", PAGE_SIZE).query("continue", next);
        if source.metadata_only {
            call = call.metadata_of_each();
        }
        let mut put =
            |object: &RawValue| Identity::of(object).map(|identity| sink(Event::Put(identity, object)));
        let metadata = page::read(call.stream().await?, &mut put).await?;
        if metadata.next.is_empty() {
            sink(Event::Listed(metadata.revision));
            return Ok(metadata.revision);
        }
        next = metadata.next;
    }
}

/// Reports what happens to `source` after `revision`, for as long as one watch lasts. It never retries.
pub async fn since(
    cluster: &Cluster,
    source: &Source,
    mut revision: Revision,
    sink: &mut (dyn FnMut(Event<'_>) + Send),
) -> Result<(), Error> {
    let outage = Outage { outages: &cluster.outages, path: &source.path };
    watch(cluster, source, &mut revision, &outage, sink).await
}

async fn watch(
    cluster: &Cluster,
    source: &Source,
    position: &mut Revision,
    outage: &Outage<'_>,
    sink: &mut (dyn FnMut(Event<'_>) + Send),
) -> Result<(), Error> {
    #[derive(Deserialize)]
    struct Line<'a> {
        #[serde(rename = "type")]
        kind: &'a str,
        #[serde(borrow)]
        object: &'a RawValue,
    }

    let call = (source.request(cluster).query("watch", "true").query("allowWatchBookmarks", "true"))
        .query("resourceVersion", position.to_string())
        .query("timeoutSeconds", WATCH_SECONDS.to_string());
    let call = if source.metadata_only { call.metadata_only() } else { call };
    // A connection can die without a word, so the server's timeout is kept here too.
    let overdue = tokio::time::sleep(Duration::from_secs(WATCH_SECONDS + 10));
    let mut lines = std::pin::pin!(call.stream().await?.lines().take_until(overdue));
    outage.end();
    let opened = tokio::time::Instant::now();
    while let Some(line) = lines.next().await {
        let line = line.map_err(|error| Error::Unreachable(error.to_string()))?;
        let Line { kind, object } = serde_json::from_str(&line)?;
        if kind == "ERROR" {
            return Err(Refusal(serde_json::from_str(object.get())?).into());
        }
        let identity = Identity::of(object)?;
        *position = identity.revision;
        sink(match kind {
            "DELETED" => Event::Deleted(identity),
            "BOOKMARK" => Event::Bookmark(identity.revision),
            _ => Event::Put(identity, object),
        });
    }
    // A server that is shutting down ends watches at once; do not spin on it.
    tokio::time::sleep_until(opened + FIRST_RETRY).await;
    Ok(())
}

/// Since when each interrupted watch has been failing.
#[derive(Default)]
pub(crate) struct Outages(Mutex<HashMap<String, Instant>>);

impl Outages {
    /// The paths of the watches that have failed for longer than `tolerance`.
    pub(crate) fn longer_than(&self, tolerance: Duration) -> Vec<String> {
        let outages = self.0.lock();
        outages
            .iter()
            .filter(|(_, since)| since.elapsed() > tolerance)
            .map(|(path, _)| path.clone())
            .collect()
    }
}

struct Outage<'a> {
    outages: &'a Outages,
    path: &'a str,
}

impl Outage<'_> {
    /// Returns whether this is news.
    fn begin(&self) -> bool {
        let mut outages = self.outages.0.lock();
        !outages.contains_key(self.path) && outages.insert(self.path.to_owned(), Instant::now()).is_none()
    }

    fn end(&self) {
        self.outages.0.lock().remove(self.path);
    }
}

impl Drop for Outage<'_> {
    fn drop(&mut self) {
        self.end();
    }
}
