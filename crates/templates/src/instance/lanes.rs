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
    /// Those that have left the line and been queued, and have yet to come.
    called: HashSet<String>,
}

impl Lane {
    fn call_next(&mut self, queue: &Queue) {
        if let Some(next) = self.line.pop_front() {
            self.in_line.remove(&next);
            queue.add(&next);
            self.called.insert(next);
        }
    }
}

/// Dropping it calls the next in line.
pub(super) struct Place<'a> {
    lanes: &'a Lanes,
    account: String,
}

impl Lanes {
    /// When a key that waits asks again, in case the one before it has moved to another Account.
    pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(30);

    pub(super) fn new(queue: Queue) -> Self {
        Self { queue, by_account: Mutex::default() }
    }

    /// A place for `key`. If there is none, it is queued again when its turn comes.
    pub(super) fn enter(&self, account: &str, key: &str) -> Option<Place<'_>> {
        let mut lanes = self.by_account.lock();
        let lane = lanes.entry(account.to_owned()).or_default();
        let is_its_turn = lane.called.remove(key) || lane.line.is_empty();
        if is_its_turn && lane.working < WORKERS_PER_ACCOUNT {
            lane.working += 1;
            return Some(Place { lanes: self, account: account.to_owned() });
        }
        if lane.in_line.insert(key.to_owned()) {
            lane.line.push_back(key.to_owned());
        }
        // Whoever was called has moved to another Account, or is about to come.
        if lane.working == 0 {
            lane.call_next(&self.queue);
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
        if lane.working == 0 && lane.line.is_empty() {
            lanes.remove(&self.account);
        } else {
            lane.call_next(&self.lanes.queue);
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
        assert!(lanes.enter("slow", "newcomer").is_none());
        assert!(lanes.enter("slow", "16").is_some());
    }
}
