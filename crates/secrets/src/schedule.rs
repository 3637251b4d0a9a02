//! When to ask a store again.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use stallage_api::secrets::{ExternalSecretSpec, RefreshPolicy, parse_duration};
use stallage_platform::Next;

const SHORTEST: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_hours(1);

/// How often the values are fetched while nothing changes, if they are.
pub(crate) fn interval(spec: &ExternalSecretSpec) -> Option<Duration> {
    let interval = spec.refresh_interval.as_deref().and_then(parse_duration).unwrap_or(HOUR);
    (spec.refresh_policy == RefreshPolicy::Periodic && !interval.is_zero()).then_some(interval)
}

/// A little early, so that objects created together drift apart.
pub(crate) fn after(interval: Duration) -> Next {
    Next::After(interval.mul_f64(1.0 - fastrand::f64() / 10.0).max(SHORTEST))
}

/// The pauses of the keys that are failing.
#[derive(Default)]
pub(crate) struct Backoff(Mutex<HashMap<String, Duration>>);

impl Backoff {
    /// The pause doubles up to the usual `interval`, so that failing costs little more than succeeding.
    pub(crate) fn failed(&self, key: &str, interval: Option<Duration>) -> Duration {
        let longest = interval.unwrap_or(HOUR).clamp(SHORTEST, HOUR);
        let mut pauses = self.0.lock();
        *pauses
            .entry(key.to_owned())
            .and_modify(|pause| *pause = (*pause * 2).min(longest))
            .or_insert(SHORTEST)
    }

    pub(crate) fn reset(&self, key: &str) {
        self.0.lock().remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_of_failures_under_a_daily_refresh_costs_a_few_dozen_calls() {
        let (backoff, day) = (Backoff::default(), Duration::from_hours(24));
        let (mut elapsed, mut calls) = (Duration::ZERO, 0);
        while elapsed < day {
            elapsed += backoff.failed("key", Some(day));
            calls += 1;
        }
        assert_eq!(calls, 35);
        backoff.reset("key");
        assert_eq!(backoff.failed("key", Some(day)), SHORTEST);
    }
}
