//! The controller of ExternalSecrets.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use stallage_api::secrets::{CreationPolicy, DeletionPolicy, ExternalSecret, RefreshPolicy};
use stallage_platform::install::digest;
use stallage_platform::{Attempts, Controller, Error, Fault, Next, Reconciler, Term, Work, status};

use crate::content::{Content, Fetched};
use crate::failure::{Failure, Kind};
use crate::fence::Fence;
use crate::fetch::Fetch;
use crate::lanes::Lane;
use crate::reach::Reach;
use crate::records::ExternalRecord;
use crate::report::Outcome;
use crate::schedule::{self, Backoff};
use crate::writer::Writer;
use crate::{Shared, triggers};

const NAME: &str = "external-secrets";
/// Many, since most of a sync is waiting for a store, and several Accounts' stores may hang.
const WORKERS: usize = 256;
const WORKERS_PER_ACCOUNT: usize = 16;
const DEADLINE: Duration = Duration::from_mins(2);
/// A Secret that no sync has written is not watched, so its coming is polled for. So is a change of the
/// templates of a skipped ExternalSecret.
const POLL: Duration = Duration::from_secs(30);

pub(crate) fn controller(shared: &Arc<Shared>) -> Controller {
    let (queue, backoff) = (shared.reports.syncs.clone(), Arc::new(Backoff::default()));
    triggers::of_syncs(shared, &queue, &backoff);
    let syncer = Syncer { shared: shared.clone(), backoff, attempts: Mutex::default() };
    Controller::new(NAME, WORKERS, queue, Arc::new(syncer)).per_account(WORKERS_PER_ACCOUNT)
}

struct Syncer {
    shared: Arc<Shared>,
    backoff: Arc<Backoff>,
    /// Those of the current term.
    attempts: Mutex<Attempts>,
}

#[async_trait]
impl Reconciler for Syncer {
    fn begin(&self, term: &Term) -> Vec<String> {
        *self.attempts.lock() = term.attempts.clone();
        [self.shared.records.externals.keys(), self.shared.records.externals.unread_keys()].concat()
    }

    async fn reconcile(&self, key: &str) -> Result<Next, Error> {
        let shared = &*self.shared;
        if shared.reports.holds_back(key) {
            return Ok(Next::Unfinished);
        }
        let external = match shared.records.externals.read(key) {
            Ok(Some(external)) => external,
            Ok(None) => {
                self.backoff.reset(key);
                return Ok(Next::OnChange);
            }
            Err(unread) => {
                return status::report_unread::<ExternalSecret>(&shared.platform.cluster, key, &unread).await;
            }
        };
        let is_ours = self.is_ours(&external);
        if !is_ours || external.object.metadata.deletion_timestamp.is_some() {
            Writer { shared, external: &external }.remove_leftovers(is_ours).await?;
            return Ok(Next::OnChange);
        }
        let lane = shared.lanes.of(&shared.fences.current(external.namespace()).await?, external.namespace());
        let sync = || tokio::time::timeout(DEADLINE, Box::pin(self.sync(&external, &lane)));
        let (outcome, _) = shared.allowances.run(key, sync).await;
        let outcome =
            outcome.unwrap_or_else(|_| Err(Failure::unavailable(format!("the sync took over {DEADLINE:?}"))));

        let interval = schedule::interval(&external.object.spec);
        let next = match &outcome {
            Err(failure) if failure.kind == Kind::Skipped => {
                failure.retry_after(self.backoff.failed(key, Some(POLL)))
            }
            Err(failure) => failure.retry_after(self.backoff.failed(key, interval)),
            Ok(Outcome::Missing) => Next::After(self.backoff.failed(key, Some(POLL))),
            Ok(_) => {
                self.backoff.reset(key);
                interval.map_or(Next::OnChange, schedule::after)
            }
        };
        shared.reports.tell(&external, outcome, lane);
        Ok(next)
    }

    fn version(&self, key: &str) -> String {
        self.shared.records.externals.get(key).map(|external| external.identity()).unwrap_or_default()
    }
}

impl Syncer {
    fn is_ours(&self, external: &ExternalRecord) -> bool {
        let records = &self.shared.records;
        !records.operator_runs(&self.shared.platform)
            && !external.stores().iter().filter_map(|key| records.store(key)).any(|store| store.is_foreign())
    }

    async fn sync(&self, external: &Arc<ExternalRecord>, lane: &Arc<Lane>) -> Result<Outcome, Failure> {
        let (shared, target) = (&*self.shared, &external.object.spec.target);
        if let Some(fault) = &external.fault {
            return Err(fault.clone());
        }
        let fence = shared.fences.current(external.namespace()).await?;
        external.stores().iter().try_for_each(|store| shared.records.check_store(store))?;
        let fetch = Fetch::admit(shared, external, &fence, lane)?;
        let writer = Writer { shared, external };
        let cached = writer.cached()?;
        let is_intact = cached.as_ref().is_some_and(|secret| secret.intact_claim(external.name()).is_some());
        if is_settled(external) && (is_intact || target.creation_policy == CreationPolicy::None) {
            return Ok(Outcome::NotDue);
        }
        if target.creation_policy == CreationPolicy::Merge
            && cached.is_none()
            && writer.read(external.target()).await?.is_none()
        {
            return Ok(Outcome::Missing);
        }
        if cached.is_some() && !is_intact {
            // Whatever keeps undoing the Secret must not make Stallage spin.
            lane.spend().await;
        }
        let fetched = self.fetch(fetch, external, &fence, lane).await.map_err(|it| blamed(it, external))?;
        // A grant withdrawn during a slow fetch must stop this sync too.
        Fetch::admit(shared, external, &shared.fences.current(external.namespace()).await?, lane)?;

        let (reach, is_empty) = (Reach::of(external, &fence, &fetched), fetched.is_empty());
        let content =
            if is_empty { Content::default() } else { self.compose(external, fetched, lane).await? };
        let at = format!("Secret {}", external.target());
        if let Some(claim) = cached.as_ref().and_then(|secret| secret.claim(external.name()))
            && let (Some(now), Some(before)) = (&reach, &claim.reach)
            && now.falls_short_of(before, claim.keys.iter().any(|key| !content.data.contains_key(key)))
        {
            return Err(Failure::invalid(format!(
                "keys are no longer found since the Account's grant changed, so {at} is kept as it is: to go on \
                 without them, delete it, or edit the spec to find what is left"
            )));
        }
        match target.deletion_policy {
            DeletionPolicy::Retain if is_empty => return Ok(Outcome::Retained),
            DeletionPolicy::Delete if is_empty => {
                writer.delete(external.target()).await.map_err(|failure| failure.at(at))?;
                return Ok(Outcome::Deleted);
            }
            _ => {}
        }
        if target.creation_policy == CreationPolicy::None {
            return Ok(Outcome::Unchanged);
        }
        let written = writer.write(&content, reach.as_ref()).await.map_err(|failure| failure.at(at))?;
        writer.delete_former().await?;
        Ok(if written { Outcome::Written } else { Outcome::Unchanged })
    }

    /// A denial may only mean that a token has expired, or that a credential has been replaced.
    async fn fetch(
        &self,
        fetch: Fetch<'_>,
        external: &ExternalRecord,
        fence: &Fence,
        lane: &Arc<Lane>,
    ) -> Result<Fetched, Failure> {
        let shared = &*self.shared;
        let renew = || {
            let stores = external.stores().into_iter().filter_map(|key| shared.records.store(&key));
            stores.filter(|store| shared.sessions.renew(store, external.namespace())).count() > 0
        };
        match fetch.run().await {
            Err(failure) if failure.kind == Kind::Denied && renew() => {
                Fetch::admit(shared, external, fence, lane)?.run().await
            }
            outcome => outcome,
        }
    }

    async fn compose(
        &self,
        external: &Arc<ExternalRecord>,
        fetched: Fetched,
        lane: &Lane,
    ) -> Result<Content, Failure> {
        if !Content::is_laborious(&external.object) {
            return Content::compose(&external.object, fetched);
        }
        let templates = fetched.templates.iter().map(|source| digest(&source.text.as_str().into()));
        let (key, version, input) = (external.key.clone(), external.identity(), digest(&templates.collect()));
        let work =
            Work { controller: NAME.into(), key, version: version.clone(), input: Some(input.clone()) };
        let attempts = self.attempts.lock().clone();
        // Before the wait for a thread, so that the Account's syncs share a write of the Lease.
        let attempt = attempts.begin(work, &(version, input, &fetched.sets, &fetched.singles)).await?;
        let (turn, external) = (lane.rendering.clone().acquire_owned().await, external.clone());
        let composing = tokio::task::spawn_blocking(move || {
            // The thread goes on if the sync is dropped, and so keeps the turn.
            let _turn = turn;
            let content = Content::compose(&external.object, fetched);
            attempt.pass();
            content
        });
        let panicked = || Failure::unavailable("the templates could not be rendered").of(Fault::Stallage);
        composing.await.unwrap_or_else(|_| Err(panicked()))
    }
}

/// A ClusterSecretStore that does not answer is for an administrator to mend.
fn blamed(failure: Failure, external: &ExternalRecord) -> Failure {
    let is_shared = external.stores().iter().all(|store| !store.contains('/'));
    if is_shared && failure.kind == Kind::Unavailable { failure.of(Fault::Administrator) } else { failure }
}

/// Whether the refresh policy calls for no fetch while the Secret is intact. A grant that is withdrawn and given
/// back calls for none either, so this does not look at the condition.
fn is_settled(external: &ExternalRecord) -> bool {
    let (spec, Some(status)) = (&external.object.spec, &external.object.status) else { return false };
    let is_current =
        spec.refresh_policy != RefreshPolicy::OnChange || status.synced_resource_version == external.version;
    schedule::interval(spec).is_none() && !status.synced_resource_version.is_empty() && is_current
}
