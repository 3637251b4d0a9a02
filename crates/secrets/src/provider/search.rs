//! Which of a store's keys a `find` wants.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::Value;
use stallage_api::secrets::Regexp;

use crate::failure::Failure;
use crate::sync_limits::{Clock, SyncLimits};

pub(crate) const MAX_FOUND: usize = 1000;
/// What the names that match may take. Their tags may yet rule most of them out.
const MAX_NAME_BYTES: usize = 1 << 20;

pub(crate) struct Search<'a> {
    /// What every match starts with, which spares a store's other parts from being listed.
    pub(crate) root: &'a str,
    pub(crate) tags: &'a BTreeMap<String, String>,
    /// Whether a key is under the root, and granted.
    pub(crate) allows: &'a (dyn Fn(&str) -> bool + Sync),
    pub(crate) pattern: Arc<Regexp>,
    pub(crate) limits: &'a SyncLimits,
    /// What the names that have matched so far take.
    pub(crate) name_bytes: AtomicUsize,
}

impl Search<'_> {
    /// `tags` is a JSON object.
    pub(super) fn is_tagged(&self, tags: &Value) -> bool {
        self.tags.iter().all(|(key, value)| tags[key] == **value)
    }

    /// Those of one page's `names` that are allowed and match. It may wait, so drop the page's reply first.
    pub(super) async fn select(&self, mut names: Vec<String>) -> Result<Vec<String>, Failure> {
        names.retain(|name| (self.allows)(name));
        let pattern = self.pattern.clone();
        let matching = move |clock: Clock| {
            let mut matching = Vec::new();
            for name in names {
                clock.check()?;
                pattern.check_search(&name).map_err(Failure::invalid)?;
                matching.extend(pattern.is_match(&name).then_some(name));
            }
            Ok(matching)
        };
        let names = self.limits.compute(matching).await?;
        let bytes: usize = names.iter().map(|name| 2 * size_of::<String>() + name.len()).sum();
        let bytes = self.name_bytes.fetch_add(bytes, Relaxed) + bytes;
        if bytes > MAX_NAME_BYTES {
            return Err(too_many_keys());
        }
        self.limits.make_room(bytes).await;
        Ok(names)
    }
}

pub(crate) fn too_many_keys() -> Failure {
    Failure::invalid(format!(
        "more than {MAX_FOUND} keys match, or their names take over 1 MiB: narrow the search"
    ))
}
