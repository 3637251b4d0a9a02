//! Admitting a request by reserving what it adds.

use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use serde_json::value::RawValue;
use stallage_platform::ledger::{Claim, Subject};
use stallage_platform::watch::Identity;
use stallage_platform::{NamespaceRecord, Platform};
use stallage_serving::Refusal;
use stallage_serving::admission::{Admitted, Review, Reviewer};

use crate::cost::appraise;
use crate::demand::Demand;
use crate::native::NativeQuotas;
use crate::words;

pub(crate) struct QuotaReviewer {
    pub(crate) platform: Arc<Platform>,
    pub(crate) native: NativeQuotas,
}

#[async_trait]
impl Reviewer for QuotaReviewer {
    async fn review(&self, review: &Review<'_>) -> Result<Admitted, Refusal> {
        let Some(object) = review.object else { return Ok(Admitted::default()) };
        let Some(account) = self.account_of(&review.namespace).await? else { return Ok(Admitted::default()) };
        let resource = review.group_resource();
        let (claim, demand) = read(review, object).map_err(|error| {
            Refusal::bad_request(format!("cannot tell what {resource} {:?} costs: {error}", review.name))
        })?;
        if let Some(denial) = self.native.refusal(&claim, &demand).await? {
            return Err(words::refusal(&resource, &review.name, &account, &denial));
        }
        let price = Arc::new(move |limits: &_| demand.charges(limits));
        match self.platform.ledgers.reserve(&account, claim, price).await {
            Ok(Ok(nearing)) => Ok(Admitted { warnings: words::warnings(&nearing), ..Admitted::default() }),
            Ok(Err(denial)) => Err(words::refusal(&resource, &review.name, &account, &denial)),
            // Its own status would read as if it were about the caller's object.
            Err(error) => {
                Err(Refusal::unavailable(format!("cannot reserve quota of account {account}: {error}")))
            }
        }
    }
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

fn read(review: &Review<'_>, object: &RawValue) -> serde_json::Result<(Claim, Demand)> {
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
    Ok((claim, Demand { new: new.cost, old, unspecified: new.unspecified }))
}
