//! The health of every running cache, for verdicts and metrics.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use stallage_serving::Refusal;

use crate::watch::{Outages, Source};
use crate::{Cluster, path};

const STALE_AFTER: Duration = Duration::from_secs(20);

pub(super) struct Health {
    pub(super) resource: String,
    pub(super) unread: AtomicUsize,
    path: String,
    outages: Arc<Outages>,
}

impl Health {
    pub(super) fn fresh(&self) -> Result<(), Refusal> {
        if self.outages.longer_than(STALE_AFTER).contains(&self.path) {
            return Err(Refusal::unavailable(format!("Stallage cannot watch {}; try again", self.resource)));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Caches(Arc<Mutex<Vec<Weak<Health>>>>);

impl Caches {
    pub(super) fn register(&self, cluster: &Cluster, source: &Source) -> Arc<Health> {
        let health = Arc::new(Health {
            resource: path::resource_of(&source.path).to_string(),
            unread: AtomicUsize::new(0),
            path: source.path.clone(),
            outages: cluster.outages.clone(),
        });
        let mut caches = self.0.lock();
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(Arc::downgrade(&health));
        health
    }
}

impl Collector for Caches {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut unread: BTreeMap<String, u64> = BTreeMap::new();
        for cache in self.0.lock().iter().filter_map(Weak::upgrade) {
            *unread.entry(cache.resource.clone()).or_default() += cache.unread.load(Relaxed) as u64;
        }
        let help = "Objects that a cache has no record of, since they cannot be parsed or do not fit";
        let mut family = encoder.encode_descriptor("unreadable_objects", help, None, MetricType::Gauge)?;
        unread.iter().try_for_each(|(resource, count)| {
            family.encode_family(&[("resource", resource.as_str())])?.encode_gauge(count)
        })
    }
}
