//! The keys that a controller has yet to reconcile.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// Holds each key once, at its earliest due time, and never hands out a key that is being worked on.
///
/// It ignores keys while this replica does not lead: a new leader starts from all keys anyway.
#[derive(Clone, Default)]
pub struct Queue(Arc<Shared>);

#[derive(Default)]
struct Shared {
    schedule: Mutex<Option<Schedule>>,
    changed: Notify,
}

#[derive(Default)]
struct Schedule {
    due: HashMap<String, Instant>,
    /// The entries of `due` that are not in `running`, by time.
    waiting: BTreeSet<(Instant, String)>,
    running: HashSet<String>,
}

impl Queue {
    pub fn add(&self, key: &str) {
        self.add_after(key, Duration::ZERO);
    }

    /// Also serves to batch: changes within `delay` of the first share one reconciliation.
    pub fn add_after(&self, key: &str, delay: Duration) {
        if self.0.schedule.lock().as_mut().is_some_and(|schedule| schedule.add(key, Instant::now() + delay)) {
            self.0.changed.notify_one();
        }
    }

    pub(crate) fn set_open(&self, open: bool) {
        *self.0.schedule.lock() = open.then(Schedule::default);
    }

    /// Waits for a key to come due. The caller must [`Self::finish`] it.
    pub(crate) async fn take(&self) -> String {
        loop {
            let next =
                self.0.schedule.lock().as_mut().map_or(Err(None), |schedule| schedule.take(Instant::now()));
            match next {
                Ok(key) => return key,
                Err(Some(due)) => drop(tokio::time::timeout_at(due, self.0.changed.notified()).await),
                Err(None) => self.0.changed.notified().await,
            }
        }
    }

    pub(crate) fn finish(&self, key: &str) {
        self.0.schedule.lock().iter_mut().for_each(|schedule| schedule.finish(key));
        self.0.changed.notify_one();
    }

    /// How many keys are overdue, and for how long the oldest has been.
    pub(crate) fn backlog(&self) -> (usize, Duration) {
        let now = Instant::now();
        let schedule = self.0.schedule.lock();
        let overdue = schedule.iter().flat_map(|schedule| schedule.due.values()).filter(|due| **due <= now);
        overdue.fold((0, Duration::ZERO), |(count, oldest), due| (count + 1, oldest.max(now - *due)))
    }
}

impl Schedule {
    /// Returns whether the key is now due sooner than it was.
    fn add(&mut self, key: &str, at: Instant) -> bool {
        if self.due.get(key).is_some_and(|due| *due <= at) {
            return false;
        }
        if let Some(later) = self.due.insert(key.to_owned(), at) {
            self.waiting.remove(&(later, key.to_owned()));
        }
        !self.running.contains(key) && self.waiting.insert((at, key.to_owned()))
    }

    /// The key that is due, or else when one will be.
    fn take(&mut self, now: Instant) -> Result<String, Option<Instant>> {
        if let Some((due, _)) = self.waiting.first().filter(|(due, _)| *due > now) {
            return Err(Some(*due));
        }
        let (_, key) = self.waiting.pop_first().ok_or(None)?;
        self.due.remove(&key);
        self.running.insert(key.clone());
        Ok(key)
    }

    fn finish(&mut self, key: &str) {
        self.running.remove(key);
        self.waiting.extend(self.due.get(key).map(|due| (*due, key.to_owned())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_waits_once_at_its_earliest_time() {
        let (now, mut schedule) = (Instant::now(), Schedule::default());
        let [soon, late] = [1, 2].map(|seconds| now + Duration::from_secs(seconds));
        for at in [late, soon, late] {
            schedule.add("a", at);
        }
        assert_eq!(schedule.take(now), Err(Some(soon)));
        assert_eq!(schedule.take(late), Ok("a".into()));
        assert_eq!(schedule.take(late), Err(None));
    }

    #[test]
    fn a_key_added_while_it_runs_comes_back_afterwards() {
        let (now, mut schedule) = (Instant::now(), Schedule::default());
        schedule.add("a", now);
        assert_eq!(schedule.take(now), Ok("a".into()));
        schedule.add("a", now);
        assert_eq!(schedule.take(now), Err(None));
        schedule.finish("a");
        assert_eq!(schedule.take(now), Ok("a".into()));
    }
}
