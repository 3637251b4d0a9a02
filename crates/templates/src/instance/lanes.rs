//! Shares the workers out, so that an Account whose writes are slow, or many, cannot hold them all.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use stallage_platform::Queue;

const WORKERS_PER_ACCOUNT: usize = 16;

pub(super) struct Lanes {
    queue: Queue,
    by_account: Mutex<HashMap<String, Lane>>,
}

#[derive(Default)]
struct Lane {
    working: usize,
    line: VecDeque<String>,
    in_line: HashSet<String>,
}

/// Dropping it calls the next in line.
pub(super) struct Place<'a> {
    lanes: &'a Lanes,
    account: String,
}

impl Lanes {
    /// When a key that waits asks again, in case the one before it has moved to another Account.
    pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(10);

    pub(super) fn new(queue: Queue) -> Self {
        Self { queue, by_account: Mutex::default() }
    }

    /// A place for `key`. If there is none, it is queued again when its turn comes.
    pub(super) fn enter(&self, account: &str, key: &str) -> Option<Place<'_>> {
        let mut lanes = self.by_account.lock();
        let lane = lanes.entry(account.to_owned()).or_default();
        if lane.working < WORKERS_PER_ACCOUNT {
            lane.working += 1;
            return Some(Place { lanes: self, account: account.to_owned() });
        }
        if lane.in_line.insert(key.to_owned()) {
            lane.line.push_back(key.to_owned());
        }
        None
    }

    pub(super) fn clear(&self) {
        self.by_account.lock().clear();
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lanes = self.lanes.by_account.lock();
        let Some(lane) = lanes.get_mut(&self.account) else { return };
        lane.working = lane.working.saturating_sub(1);
        match lane.line.pop_front() {
            Some(next) => {
                lane.in_line.remove(&next);
                self.lanes.queue.add(&next);
            }
            None if lane.working == 0 => drop(lanes.remove(&self.account)),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_lane_holds_up_only_its_own_account() {
        let lanes = Lanes::new(Queue::default());
        let mut places: Vec<_> = (0..100).filter_map(|key| lanes.enter("slow", &key.to_string())).collect();
        assert_eq!(places.len(), WORKERS_PER_ACCOUNT);
        assert!(lanes.enter("other", "a").is_some());
        places.pop();
        assert!(lanes.enter("slow", "16").is_some());
    }
}
