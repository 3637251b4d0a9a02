//! Leader election: compare-and-swap on a Lease, timed by this machine's monotonic clock alone.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::controller::Controllers;
use crate::lease::{self, Leases};
use crate::{Cluster, Error, Revision, path, revision_of};

const NAME: &str = "stallage";
/// As the Lease's holder, this keeps every replica that is running from ever leading again.
pub const RETIRED: &str = "stallage-uninstall";
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// A leader stops this long after it began its last successful renewal, well before others take over.
const RENEW_DEADLINE: Duration = Duration::from_secs(9);
const RETRY: Duration = Duration::from_millis(500);

/// One unbroken period of leadership.
#[derive(Clone)]
pub struct Term {
    /// Greater than that of every earlier term.
    pub epoch: Revision,
    deadline: Arc<Mutex<Instant>>,
    over: CancellationToken,
}

impl Term {
    /// Whether this replica may still write as the leader.
    pub fn holds(&self) -> bool {
        !self.over.is_cancelled() && Instant::now() < *self.deadline.lock()
    }

    pub async fn ended(&self) {
        self.over.cancelled().await;
    }
}

/// Stands for election until `shutdown`, running `controllers` during each term, then hands over.
pub(crate) async fn campaign(
    leases: Leases,
    controllers: Controllers,
    leading: Gauge,
    shutdown: CancellationToken,
) {
    while let Some((mut revision, since)) = shutdown.run_until_cancelled(acquire(&leases)).await {
        let deadline = Arc::new(Mutex::new(since + RENEW_DEADLINE));
        let term = Term { epoch: revision, deadline, over: CancellationToken::new() };
        tracing::info!(identity = leases.identity, epoch = term.epoch, "leading");
        leading.set(1);
        let running: JoinSet<()> = controllers.0.lock().iter().map(|c| c.clone().run(term.clone())).collect();

        if let Some(reason) = shutdown.run_until_cancelled(hold(&leases, &term, &mut revision)).await {
            tracing::warn!(reason, "no longer leading");
        }
        term.over.cancel();
        running.join_all().await;
        leading.set(0);
        if shutdown.is_cancelled() && !matches!(timeout(RENEW_EVERY, release(&leases)).await, Ok(Ok(()))) {
            tracing::warn!("cannot hand over the leader's Lease; the next leader waits for it to expire");
        }
    }
}

/// Stops the controllers of the replicas that run in `namespace`, so that nothing removed is put back.
///
/// Returns once the leader has had time to notice.
pub async fn retire(cluster: &Cluster, namespace: &str) -> Result<(), Error> {
    let path = path::item(&path::within::<Lease>(namespace), NAME);
    // The time makes it a new version even if the Lease is retired already.
    let spec = json!({ "holderIdentity": RETIRED, "renewTime": MicroTime(Timestamp::now()) });
    // It is created if need be, for a replica that is about to lead. Without the namespace there is none.
    let lease = json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": { "name": NAME }, "spec": spec });
    if cluster.apply(&path, &lease).optional::<Value>().await?.is_some() {
        sleep(RENEW_EVERY + RETRY).await;
    }
    Ok(())
}

/// Returns the Lease's revision, and when the write that won it began.
async fn acquire(leases: &Leases) -> (Revision, Instant) {
    let mut changes = leases.cache.positions();
    let mut observed = (None, Instant::now());
    loop {
        changes.mark_unchanged();
        let lease = leases.cached(NAME);
        let version = lease.as_ref().and_then(|lease| lease.metadata.resource_version.clone());
        if observed.0 != version {
            observed = (version.clone(), Instant::now());
        }
        let holder = lease.as_deref().map(lease::holder).unwrap_or_default();
        let mut next_try = observed.1 + lease::DURATION;
        // Starting a replica after an uninstallation is installing again.
        let is_news = version.as_ref().and_then(|version| version.parse().ok()) > Some(leases.started_at);
        if holder == RETIRED && is_news {
            next_try = Instant::now() + lease::DURATION;
        } else if ["", RETIRED, &leases.identity].contains(&holder) || Instant::now() >= next_try {
            let started = Instant::now();
            match write(leases, leases.held(NAME), version).await {
                Ok(revision) => return (revision, started),
                Err(error) => tracing::debug!(%error, "did not win the leader's Lease"),
            }
            next_try = Instant::now() + RETRY;
        }
        timeout_at(next_try, changes.changed()).await.ok();
    }
}

/// Renews until that is no longer possible, and says why.
async fn hold(leases: &Leases, term: &Term, revision: &mut Revision) -> &'static str {
    loop {
        let deadline = *term.deadline.lock();
        let renewal = async {
            sleep(RENEW_EVERY).await;
            renew(leases, revision).await
        };
        match timeout_at(deadline, renewal).await {
            Ok(Some(started)) if term.holds() => *term.deadline.lock() = started + RENEW_DEADLINE,
            Ok(None) => return "another replica holds the Lease",
            Ok(Some(_)) | Err(_) => return "the Lease could not be renewed in time",
        }
    }
}

/// Returns when the successful write began, or `None` if the Lease is no longer ours.
async fn renew(leases: &Leases, revision: &mut Revision) -> Option<Instant> {
    loop {
        let started = Instant::now();
        match write(leases, leases.held(NAME), Some(revision.to_string())).await {
            Ok(renewed) => {
                *revision = renewed;
                return Some(started);
            }
            Err(error) => tracing::debug!(%error, "cannot renew the leader's Lease"),
        }
        // The write may have landed without our hearing of it, or someone edited the Lease.
        match own_version(leases).await {
            Ok(Some(version)) => *revision = version.parse().ok()?,
            Ok(None) => return None,
            Err(_) => {}
        }
        sleep(RETRY).await;
    }
}

async fn release(leases: &Leases) -> Result<(), Error> {
    if let Some(version) = own_version(leases).await? {
        let mut lease = leases.held(NAME);
        lease["spec"]["holderIdentity"] = Value::Null;
        write(leases, lease, Some(version)).await?;
    }
    Ok(())
}

async fn own_version(leases: &Leases) -> Result<Option<String>, Error> {
    let lease: Option<Lease> = leases.cluster.get(&leases.path(NAME)).optional().await?;
    Ok(lease
        .filter(|lease| lease::holder(lease) == leases.identity)
        .and_then(|lease| lease.metadata.resource_version))
}

async fn write(leases: &Leases, mut lease: Value, version: Option<String>) -> Result<Revision, Error> {
    let call = if let Some(version) = version {
        lease["metadata"]["resourceVersion"] = version.into();
        leases.cluster.replace(&leases.path(NAME), &lease)
    } else {
        leases.cluster.create(&leases.collection, &lease)
    };
    Ok(revision_of(&call.send().await?))
}

#[cfg(test)]
impl Term {
    pub(crate) fn lasting(duration: Duration) -> Self {
        Self {
            epoch: 1,
            deadline: Arc::new(Mutex::new(Instant::now() + duration)),
            over: CancellationToken::new(),
        }
    }
}
