//! Admitting a request by reserving what it adds.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use serde_json::value::RawValue;
use stallage_platform::ledger::{Claim, Denial, Subject};
use stallage_platform::watch::Identity;
use stallage_platform::{NamespaceRecord, Platform};
use stallage_serving::Refusal;
use stallage_serving::admission::{Admitted, Review, Reviewer};
use tokio::time::{Instant, sleep};

use crate::cost::appraise;
use crate::demand::Demand;
use crate::limits::Limits;
use crate::native::NativeQuotas;
use crate::owner::Owner;
use crate::refusals::Refusals;
use crate::words;

/// How long a review waits for the others of its request. It holds memory meanwhile that those may need.
const PATIENCE: Duration = Duration::from_secs(1);
/// kube-apiserver reports the refusal that arrives first, which should be that of the webhook whose reason it is.
const DEFERENCE: Duration = Duration::from_millis(50);

pub(crate) struct QuotaReviewer {
    pub(crate) platform: Arc<Platform>,
    pub(crate) limits: Arc<Limits>,
    pub(crate) native: NativeQuotas,
    pub(crate) refusals: Arc<Refusals>,
}

#[async_trait]
impl Reviewer for QuotaReviewer {
    async fn review(&self, review: &Review<'_>) -> Result<Admitted, Refusal> {
        let Some(object) = review.object else { return Ok(Admitted::default()) };
        let Some(account) = self.account_of(&review.namespace).await? else { return Ok(Admitted::default()) };
        let resource = review.group_resource();
        if let Some(quota) = self.limits.unreadable(&account, &resource.to_string()) {
            return Err(words::unreadable(&resource, &review.name, &quota));
        }
        if let Some(refusal) = self.refusals.foreseen(review).await {
            return repeat(refusal).await;
        }
        let (claim, demand, owner) = read(review, object).map_err(|error| {
            Refusal::bad_request(format!("cannot tell what {resource} {:?} costs: {error}", review.name))
        })?;
        let refusal = |denial: &Denial| words::refusal(&resource, &review.name, &account, &owner, denial);
        if let Some(denial) = self.native.refusal(&claim, &demand).await? {
            return Err(refusal(&denial));
        }

        let attempt = claim.subject.replaces.is_none().then(|| self.refusals.attempt(&claim.uid));
        let price = Arc::new(move |limits: &_| demand.charges(limits));
        let ledgers = &self.platform.ledgers;
        let verdict =
            ledgers.reserve_for(&owner.key, &account, claim.clone(), price).await.map_err(|error| {
                // Its own status would read as if it were about the caller's object.
                Refusal::unavailable(format!("cannot reserve quota of account {account}: {error}"))
            })?;
        // This webhook fails closed, so a refusal that it repeats is certain, whichever webhook it came from.
        if let (Some(attempt), Ok(_) | Err(Denial::Refused)) = (attempt, &verdict)
            && let Some(refusal) = attempt.refusal(Instant::now() + PATIENCE).await
        {
            ledgers.cancel(&account, claim).await;
            return repeat(refusal).await;
        }
        match verdict {
            Ok(nearing) => Ok(Admitted { warnings: words::warnings(&nearing), ..Admitted::default() }),
            Err(Denial::Refused) => repeat(refusal(&Denial::Refused)).await,
            Err(denial) => Err(refusal(&denial)),
        }
    }
}

/// Refuses for another webhook's reason.
async fn repeat(refusal: Refusal) -> Result<Admitted, Refusal> {
    sleep(DEFERENCE).await;
    Err(refusal)
}

impl QuotaReviewer {
    /// The Account whose quotas bind `namespace`. If the cache knows of none, kube-apiserver is asked.
    async fn account_of(&self, namespace: &str) -> Result<Option<String>, Refusal> {
        let bound_by = |namespace: &NamespaceRecord| namespace.bound_by().map(str::to_owned);
        match self.platform.namespaces.get(namespace).as_deref().and_then(bound_by) {
            Some(account) => Ok(Some(account)),
            None => Ok(self.platform.read_namespace(namespace).await?.as_ref().and_then(bound_by)),
        }
    }
}

fn read(review: &Review<'_>, object: &RawValue) -> serde_json::Result<(Claim, Demand, Owner)> {
    let (resource, now) = (review.group_resource().to_string(), Timestamp::now());
    let new = appraise(&resource, object, now)?;
    let (uid, replaces, old) = match review.old_object {
        Some(old) => {
            let Identity { uid, revision, .. } = Identity::of(old)?;
            (uid, Some(revision), Some(appraise(&resource, old, now)?.cost))
        }
        None => (Identity::of(object)?.uid, None, None),
    };
    let subject = Subject {
        resource,
        version: review.resource.version.clone(),
        namespace: review.namespace.clone(),
        name: review.name.clone(),
        replaces,
    };
    let claim = Claim { subject, uid, ticket: fastrand::u32(..), dry_run: review.dry_run };
    Ok((claim, Demand { new: new.cost, old, unspecified: new.unspecified }, Owner::of(review, object)?))
}
