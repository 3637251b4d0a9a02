//! Objects with their viewers, and a journal from which each viewer's watch is derived.
//!
//! What a viewer sees changes with the object and with RBAC, and those arrive on separate watches, in any
//! order. So an entry is stamped with the greatest revision seen so far. One that did not raise it is *late*:
//! a list with that resourceVersion may or may not have shown it, so a watch from there repeats it.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;

use serde_json::Value;
use stallage_platform::{Principal, Revision};
use stallage_serving::rest::Selection;

use crate::rbac::Principals;

/// Roughly what the journal may keep alive. A watch that falls further behind must list again.
const JOURNAL_BYTES: usize = 2 << 20;
const ENTRY_BYTES: usize = 256;
/// How many entries are kept however old they are, as in kube-apiserver's watch cache.
const MIN_ENTRIES: usize = 100;

/// A record that a view lists.
pub(crate) trait Listed: Send + Sync + 'static {
    fn revision(&self) -> Revision;

    fn is_selected_by(&self, selection: &Selection) -> bool;

    /// Roughly the memory that it takes.
    fn bytes(&self) -> usize;

    /// The object as the view shows it.
    fn render(&self) -> Value;
}

/// An object with its viewers, if it exists.
pub(super) type State<T> = Option<(Arc<T>, Principals)>;

/// Who asks, and for what.
pub(super) struct Reader {
    pub(super) principals: Vec<Principal>,
    /// Whether it may read everything by a right that RBAC does not show.
    pub(super) privileged: bool,
    pub(super) selection: Selection,
}

impl Reader {
    fn is_among(&self, viewers: &[Principal]) -> bool {
        self.principals.iter().any(|principal| viewers.binary_search(principal).is_ok())
    }

    fn sees<T: Listed>(&self, listing: &Listing<T>, overseers: &[Principal]) -> bool {
        (self.privileged || self.is_among(overseers) || self.is_among(&listing.viewers))
            && listing.object.is_selected_by(&self.selection)
    }
}

struct Listing<T> {
    object: Arc<T>,
    /// Sorted.
    viewers: Vec<Principal>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Sighting<T> {
    Added(Arc<T>),
    Modified(Arc<T>),
    /// It still exists, but this reader no longer sees it.
    Lost(Arc<T>),
    Deleted(Arc<T>, Revision),
}

struct Entry<T> {
    stamp: Revision,
    late: bool,
    bytes: usize,
    /// Those who saw everything just before.
    overseers: Arc<[Principal]>,
    change: Change<T>,
}

enum Change<T> {
    Listing { old: Option<Arc<Listing<T>>>, new: Option<Arc<Listing<T>>> },
    Overseers { new: Arc<[Principal]>, listings: Vec<Arc<Listing<T>>> },
}

/// The number of the next journal entry to read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Cursor(usize);

pub(super) struct Catalog<T> {
    listings: BTreeMap<String, Arc<Listing<T>>>,
    by_viewer: HashMap<Principal, BTreeSet<String>>,
    overseers: Arc<[Principal]>,
    journal: VecDeque<Entry<T>>,
    journal_bytes: usize,
    forgotten: usize,
    /// The oldest revision from which a watch can start.
    pub(super) floor: Revision,
    pub(super) position: Revision,
}

impl<T: Listed> Catalog<T> {
    pub(super) fn new() -> Self {
        let (listings, by_viewer, overseers, journal) = Default::default();
        Self {
            listings,
            by_viewer,
            overseers,
            journal,
            journal_bytes: 0,
            forgotten: 0,
            floor: 0,
            position: 0,
        }
    }

    /// Forgets how the present state came about, and dates it `revision`.
    pub(super) fn begin_at(&mut self, revision: Revision) {
        self.forgotten += std::mem::take(&mut self.journal).len();
        (self.journal_bytes, self.floor, self.position) = (0, revision, revision);
    }

    /// Records the state of some objects after the event at `revision`.
    pub(super) fn file(&mut self, states: Vec<(String, State<T>)>, revision: Revision) {
        // The caches may be ahead of the event that is being handled.
        let revisions =
            states.iter().filter_map(|(_, state)| state.as_ref()).map(|(object, _)| object.revision());
        let revision = revisions.fold(revision, Revision::max);
        let changes = states.into_iter().filter_map(|(name, state)| self.replace(name, state)).collect();
        self.record(changes, revision);
    }

    /// Records who sees everything.
    pub(super) fn appoint(&mut self, overseers: &Principals, revision: Revision) {
        if !self.overseers.iter().eq(overseers) {
            let new: Arc<[Principal]> = overseers.iter().cloned().collect();
            let listings = self.listings.values().cloned().collect();
            self.record(vec![Change::Overseers { new: new.clone(), listings }], revision);
            self.overseers = new;
        }
    }

    fn replace(&mut self, name: String, state: State<T>) -> Option<Change<T>> {
        let new = state
            .map(|(object, viewers)| Arc::new(Listing { object, viewers: viewers.into_iter().collect() }));
        let old = self.listings.get(&name).cloned();
        let [before, after] =
            [&old, &new].map(|listing| listing.as_ref().map(|l| (l.object.revision(), &l.viewers)));
        if before == after {
            return None;
        }
        for viewer in old.iter().flat_map(|old| &old.viewers) {
            if self.by_viewer.get_mut(viewer).is_some_and(|names| names.remove(&name) && names.is_empty()) {
                self.by_viewer.remove(viewer);
            }
        }
        for viewer in new.iter().flat_map(|new| &new.viewers) {
            self.by_viewer.entry(viewer.clone()).or_default().insert(name.clone());
        }
        match new.clone() {
            Some(new) => self.listings.insert(name, new),
            None => self.listings.remove(&name),
        };
        Some(Change::Listing { old, new })
    }

    fn record(&mut self, changes: Vec<Change<T>>, revision: Revision) {
        if changes.is_empty() {
            return;
        }
        let late = revision <= self.position;
        self.position = self.position.max(revision);
        for change in changes {
            let bytes = ENTRY_BYTES
                + match &change {
                    Change::Listing { old, .. } => old.as_ref().map_or(0, |old| old.object.bytes()),
                    Change::Overseers { listings, .. } => size_of_val(&listings[..]),
                };
            self.journal_bytes += bytes;
            self.journal.push_back(Entry {
                stamp: self.position,
                late,
                bytes,
                overseers: self.overseers.clone(),
                change,
            });
        }
        self.forget_while(|catalog| catalog.journal_bytes > JOURNAL_BYTES);
    }

    /// Forgets what only a watch from before `revision` would read.
    pub(super) fn forget_before(&mut self, revision: Revision) {
        self.forget_while(|catalog| {
            catalog.journal.len() > MIN_ENTRIES && catalog.journal[0].stamp < revision
        });
    }

    fn forget_while(&mut self, is_too_long: impl Fn(&Self) -> bool) {
        while is_too_long(self)
            && let Some(oldest) = self.journal.pop_front()
        {
            self.journal_bytes -= oldest.bytes;
            self.forgotten += 1;
            self.floor = self.floor.max(oldest.stamp + Revision::from(oldest.late));
        }
        // A list's version must always be one that can be watched from.
        self.position = self.position.max(self.floor);
    }

    pub(super) fn shows(&self, reader: &Reader, name: &str) -> Option<Arc<T>> {
        self.listings
            .get(name)
            .filter(|listing| reader.sees(listing, &self.overseers))
            .map(|l| l.object.clone())
    }

    /// What `reader` sees, in order of name. For a tenant, this costs what it returns.
    pub(super) fn list(&self, reader: &Reader, after: Option<&str>) -> Vec<Arc<T>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let candidates: Vec<&Arc<Listing<T>>> = if reader.privileged || reader.is_among(&self.overseers) {
            self.listings.range::<str, _>(range).map(|(_, listing)| listing).collect()
        } else {
            let own = reader.principals.iter().filter_map(|principal| self.by_viewer.get(principal));
            let names: BTreeSet<&String> = own.flat_map(|names| names.range::<str, _>(range)).collect();
            names.into_iter().filter_map(|name| self.listings.get(name)).collect()
        };
        let objects = candidates.into_iter().map(|listing| &listing.object);
        objects.filter(|object| object.is_selected_by(&reader.selection)).cloned().collect()
    }

    pub(super) fn end(&self) -> Cursor {
        Cursor(self.forgotten + self.journal.len())
    }

    /// Where a watch from `revision` starts, unless that is forgotten.
    pub(super) fn seek(&self, revision: Revision) -> Option<Cursor> {
        let known =
            self.journal.partition_point(|entry| entry.stamp + Revision::from(entry.late) <= revision);
        (revision >= self.floor).then_some(Cursor(self.forgotten + known))
    }

    /// What `reader` has seen happen since `cursor`, unless that is forgotten.
    pub(super) fn read(&self, reader: &Reader, cursor: &mut Cursor) -> Option<Vec<Sighting<T>>> {
        let unread = self.journal.range(cursor.0.checked_sub(self.forgotten)?..);
        let mut sightings = Vec::new();
        for Entry { stamp, overseers, change, .. } in unread {
            match change {
                Change::Listing { old, new } => {
                    let [before, after] = [old, new].map(|listing| {
                        listing.as_ref().filter(|l| reader.sees(l, overseers)).map(|l| l.object.clone())
                    });
                    sightings.extend(match (before, after) {
                        (Some(before), None) if new.is_none() => Some(Sighting::Deleted(before, *stamp)),
                        (before, after) => compare(before, after),
                    });
                }
                Change::Overseers { new, listings } if reader.is_among(overseers) != reader.is_among(new) => {
                    sightings.extend(listings.iter().filter_map(|listing| {
                        let [before, after] =
                            [overseers, new].map(|o| reader.sees(listing, o).then(|| listing.object.clone()));
                        compare(before, after)
                    }));
                }
                Change::Overseers { .. } => {}
            }
        }
        *cursor = self.end();
        Some(sightings)
    }
}

fn compare<T: Listed>(before: Option<Arc<T>>, after: Option<Arc<T>>) -> Option<Sighting<T>> {
    match (before, after) {
        (Some(before), Some(after)) => {
            (before.revision() != after.revision()).then_some(Sighting::Modified(after))
        }
        (Some(before), None) => Some(Sighting::Lost(before)),
        (None, after) => after.map(Sighting::Added),
    }
}

#[cfg(test)]
mod tests;
