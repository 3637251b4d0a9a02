//! Shares the workers out, so that an Account whose writes are slow, or many, cannot hold them all.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use stallage_platform::Queue;

const WORKERS_PER_ACCOUNT: usize = 16;

pub(super) struct Lanes {
    queue: Queue,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    by_account: HashMap<String, Lane>,
    /// The Account in whose lane each key is in line, or called.
    waiting: HashMap<String, String>,
}

impl State {
    /// Takes a key out of the lane of an Account that no longer owns its Space.
    fn withdraw(&mut self, account: &str, key: &str, queue: &Queue) {
        let Some(lane) = self.by_account.get_mut(account) else { return };
        if lane.called.remove(key) {
            lane.call_next(queue);
        } else if lane.in_line.remove(key) {
            lane.line.retain(|waiting| waiting != key);
        }
        if lane.working == 0 && lane.line.is_empty() {
            self.by_account.remove(account);
        }
    }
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
    /// When a key that waits asks again, in case its Space has moved to another Account.
    pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(30);

    pub(super) fn new(queue: Queue) -> Self {
        Self { queue, state: Mutex::default() }
    }

    /// A place for `key`. If there is none, it is queued again when its turn comes.
    pub(super) fn enter(&self, account: &str, key: &str) -> Option<Place<'_>> {
        let mut state = self.state.lock();
        if let Some(former) = state.waiting.remove(key).filter(|former| former != account) {
            state.withdraw(&former, key, &self.queue);
        }
        let lane = state.by_account.entry(account.to_owned()).or_default();
        let is_its_turn = lane.called.remove(key) || lane.line.is_empty();
        if is_its_turn && lane.working < WORKERS_PER_ACCOUNT {
            lane.working += 1;
            return Some(Place { lanes: self, account: account.to_owned() });
        }
        if lane.in_line.insert(key.to_owned()) {
            lane.line.push_back(key.to_owned());
        }
        if lane.working == 0 {
            lane.call_next(&self.queue);
        }
        state.waiting.insert(key.to_owned(), account.to_owned());
        None
    }

    pub(super) fn clear(&self) {
        *self.state.lock() = State::default();
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let lanes = &mut self.lanes.state.lock().by_account;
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

    #[test]
    fn keys_that_move_to_another_account_leave_no_line_behind() {
        let lanes = Lanes::new(Queue::default());
        let places: Vec<_> = (0..100).filter_map(|key| lanes.enter("old", &key.to_string())).collect();
        drop(places);
        (WORKERS_PER_ACCOUNT..100).for_each(|key| drop(lanes.enter("new", &key.to_string())));
        assert!(lanes.enter("old", "newcomer").is_some());
        let state = lanes.state.lock();
        assert!(state.by_account.is_empty() && state.waiting.is_empty());
    }
}
