//! Running a reconciler while this replica leads.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use tokio::time::Instant;

use crate::{Error, Queue, Term};

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// Longer than any one reconciliation can take, since every call has a timeout.
const STALL_AFTER: Duration = Duration::from_mins(3);

/// Brings one object at a time to its desired state. It reads the current state, never the event.
#[async_trait]
pub trait Reconciler: Send + Sync + 'static {
    /// This replica has begun to lead. Returns every key.
    fn begin(&self, term: &Term) -> Vec<String>;

    /// An error is retried with backoff.
    async fn reconcile(&self, key: &str) -> Result<Next, Error>;

    /// This replica leads no more.
    fn end(&self) {}
}

/// When to look at a key again, unless something changes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    OnChange,
    After(Duration),
}

pub struct Controller {
    name: &'static str,
    concurrency: usize,
    queue: Queue,
    reconciler: Arc<dyn Reconciler>,
    reconciliations: AtomicU64,
    errors: AtomicU64,
    last_progress: Mutex<Instant>,
    stall_after: Duration,
}

impl Controller {
    pub fn new(
        name: &'static str,
        concurrency: usize,
        queue: Queue,
        reconciler: Arc<dyn Reconciler>,
    ) -> Self {
        let (reconciliations, errors) = Default::default();
        Self {
            name,
            concurrency,
            queue,
            reconciler,
            reconciliations,
            errors,
            last_progress: Mutex::new(Instant::now()),
            stall_after: STALL_AFTER,
        }
    }

    /// Works until the term ends, abandoning whatever is under way then.
    pub(crate) async fn run(self: Arc<Self>, term: Term) {
        self.queue.set_open(true);
        self.reconciler.begin(&term).iter().for_each(|key| self.queue.add(key));
        let mut running = FuturesUnordered::new();
        let mut retries: HashMap<String, Duration> = HashMap::new();
        // The deadline is checked here too: after a pause of the whole process, timers fire in any order.
        while term.holds() {
            tokio::select! {
                biased;
                () = term.ended() => break,
                Some((key, outcome)) = running.next() => self.conclude(key, outcome, &mut retries),
                key = self.queue.take(), if running.len() < self.concurrency => {
                    running.push(async {
                        let outcome = self.reconciler.reconcile(&key).await;
                        (key, outcome)
                    });
                }
            }
        }
        drop(running);
        self.queue.set_open(false);
        self.reconciler.end();
    }

    fn conclude(&self, key: String, outcome: Result<Next, Error>, retries: &mut HashMap<String, Duration>) {
        self.reconciliations.fetch_add(1, Relaxed);
        *self.last_progress.lock() = Instant::now();
        self.queue.finish(&key);
        let last_retry = retries.remove(&key);
        match outcome {
            Ok(Next::OnChange) => {}
            Ok(Next::After(delay)) => self.queue.add_after(&key, delay),
            Err(error) => {
                // A stale cache loses a race now and then; only a repeat is a fault.
                if last_retry.is_some() || !error.is_outdated() {
                    self.errors.fetch_add(1, Relaxed);
                    tracing::warn!(controller = self.name, key, %error, "cannot reconcile; retrying");
                }
                let delay = last_retry.map_or(FIRST_RETRY, |delay| (delay * 2).min(LAST_RETRY));
                self.queue.add_after(&key, delay);
                retries.insert(key, delay);
            }
        }
    }

    /// Work has been waiting, and none has finished, for longer than any could take.
    fn is_stalled(&self) -> bool {
        self.queue.backlog().1 > self.stall_after && self.last_progress.lock().elapsed() > self.stall_after
    }
}

/// All controllers, for health and metrics.
#[derive(Clone, Default)]
pub(crate) struct Controllers(pub(crate) Arc<Mutex<Vec<Arc<Controller>>>>);

impl Controllers {
    pub(crate) fn stalled(&self) -> Vec<&'static str> {
        self.0
            .lock()
            .iter()
            .filter(|controller| controller.is_stalled())
            .map(|controller| controller.name)
            .collect()
    }
}

impl fmt::Debug for Controllers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Controllers")
    }
}

impl Collector for Controllers {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        type Series = (&'static str, &'static str, MetricType, fn(&Controller) -> u64);
        let series: [Series; 4] = [
            ("reconciliations", "Reconciliations finished", MetricType::Counter, |c| {
                c.reconciliations.load(Relaxed)
            }),
            ("reconcile_errors", "Reconciliations that failed", MetricType::Counter, |c| {
                c.errors.load(Relaxed)
            }),
            ("controller_backlog", "Keys waiting to be reconciled", MetricType::Gauge, |c| {
                c.queue.backlog().0 as u64
            }),
            ("controller_stalled", "1 if work waits and none finishes", MetricType::Gauge, |c| {
                c.is_stalled().into()
            }),
        ];
        for (name, help, kind, read) in series {
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for controller in self.0.lock().iter() {
                let labels = [("controller", controller.name)];
                let mut metric = family.encode_family(&labels)?;
                match kind {
                    MetricType::Counter => {
                        metric.encode_counter::<[(&str, &str); 0], _, u64>(&read(controller), None)?;
                    }
                    _ => metric.encode_gauge(&read(controller))?,
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use prometheus_client::registry::Registry;

    use super::*;

    /// Never finishes its first key.
    struct Stuck;

    #[async_trait]
    impl Reconciler for Stuck {
        fn begin(&self, _: &Term) -> Vec<String> {
            vec!["first".into(), "second".into()]
        }

        async fn reconcile(&self, _: &str) -> Result<Next, Error> {
            std::future::pending().await
        }
    }

    fn stuck() -> Arc<Controller> {
        Arc::new(Controller {
            stall_after: Duration::ZERO,
            ..Controller::new("stuck", 1, Queue::default(), Arc::new(Stuck))
        })
    }

    #[tokio::test]
    async fn a_stalled_controller_shows_in_health_and_metrics() {
        let controller = stuck();
        let controllers = Controllers(Arc::new(Mutex::new(vec![controller.clone()])));
        assert_eq!(controllers.stalled(), [""; 0], "an idle one has not stalled");
        let running = controller.run(Term::lasting(Duration::from_hours(1)));
        tokio::time::timeout(Duration::from_millis(10), running).await.unwrap_err();
        assert_eq!(controllers.stalled(), ["stuck"]);

        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(controllers));
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        assert!(text.contains(r#"controller_stalled{controller="stuck"} 1"#), "{text}");
    }

    #[tokio::test]
    async fn no_work_starts_after_the_term_s_deadline() {
        tokio::time::timeout(Duration::from_mins(1), stuck().run(Term::lasting(Duration::ZERO)))
            .await
            .unwrap();
    }
}
