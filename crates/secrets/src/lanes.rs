//! Each Account's own queue and budget of calls, so that one's backlog or hung store delays no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::fence::Fence;

const SYNCS: usize = 16;
/// Fewer, so that under a backlog the Secrets come first and their status follows.
const REPORTS: usize = 2;
/// A hundred calls a second, after a burst of 2,000.
const CALL_COST: Duration = Duration::from_millis(10);
const BURST: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct Lanes(Mutex<HashMap<String, Arc<Lane>>>);

impl Lanes {
    /// A namespace that is no Account's has a lane to itself.
    pub(crate) fn of(&self, fence: &Fence, namespace: &str) -> Arc<Lane> {
        let name = fence.account.clone().unwrap_or_else(|| format!("/{namespace}"));
        let mut lanes = self.0.lock();
        if !lanes.contains_key(&name) {
            lanes.retain(|_, lane| Arc::strong_count(lane) > 1 || *lane.paid_until.lock() > Instant::now());
        }
        lanes.entry(name).or_default().clone()
    }
}

/// Its semaphores are fair, so those who wait on them form a queue.
pub(crate) struct Lane {
    pub(crate) syncs: Semaphore,
    pub(crate) reports: Semaphore,
    /// Templates take a thread each.
    pub(crate) rendering: Semaphore,
    paid_until: Mutex<Instant>,
}

impl Default for Lane {
    fn default() -> Self {
        Self {
            syncs: Semaphore::new(SYNCS),
            reports: Semaphore::new(REPORTS),
            rendering: Semaphore::new(1),
            paid_until: Mutex::new(Instant::now()),
        }
    }
}

impl Lane {
    /// Waits until the budget allows one more call to a store.
    pub(crate) async fn spend(&self) {
        let wait = self.charge(Instant::now());
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }

    fn charge(&self, now: Instant) -> Duration {
        let mut paid_until = self.paid_until.lock();
        *paid_until = now.max(*paid_until) + CALL_COST;
        paid_until.saturating_duration_since(now + BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_beyond_the_burst_wait_and_the_budget_comes_back() {
        let (lane, now) = (Lane::default(), Instant::now());
        let waits: Vec<Duration> = (0..2100).map(|_| lane.charge(now)).collect();
        assert_eq!([waits[1999], waits[2099]], [Duration::ZERO, Duration::from_secs(1)]);
        assert_eq!(lane.charge(now + Duration::from_secs(2)), Duration::ZERO);
    }
}
