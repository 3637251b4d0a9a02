//! The ResourceQuotas inside Spaces.
//!
//! Kubernetes checks those after every webhook. If a request that one refuses were reserved first, a ReplicaSet
//! that retries against a full ResourceQuota would soon hold all of the Account's quota, for a minute.

use k8s_openapi::api::core::v1::ResourceQuota;
use serde::Deserialize;
use serde_json::value::RawValue;
use stallage_api::config::{Quota, QuotaUsage};
use stallage_platform::ledger::{Claim, Denial, Ledger, Limit};
use stallage_platform::watch::Source;
use stallage_platform::{Cache, Cluster, Error, path};

use crate::demand::Demand;
use crate::record::limit_name;

#[derive(Deserialize)]
struct Native {
    metadata: Named,
    #[serde(default)]
    spec: Quota,
    #[serde(default)]
    status: QuotaUsage,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

#[derive(Deserialize)]
struct List {
    items: Vec<Box<RawValue>>,
}

impl Native {
    fn refusal(&self, claim: &Claim, demand: &Demand) -> Option<Denial> {
        let limit = Limit {
            hard: self.status.hard.clone(),
            used: self.status.used.clone(),
            scopes: self.spec.requirements(),
        };
        let mut ledger =
            Ledger { limits: [(limit_name(&self.metadata.name), limit)].into(), ..Ledger::default() };
        let verdict = demand.charges(&ledger.limits).and_then(|charges| ledger.reserve(claim, charges));
        verdict.err().filter(|denial| matches!(denial, Denial::Exceeded(_) | Denial::Unfit { .. }))
    }
}

pub(crate) struct NativeQuotas {
    cluster: Cluster,
    cache: Cache<Native>,
}

impl NativeQuotas {
    pub(crate) async fn start(cluster: &Cluster) -> Self {
        let parse = |object: &RawValue| serde_json::from_str(object.get());
        let cache =
            Cache::start(cluster, Source::new(path::all::<ResourceQuota>()), parse, |_| Vec::new()).await;
        Self { cluster: cluster.clone(), cache }
    }

    /// Why a ResourceQuota is going to refuse the request, if one is. The cache only says when to look.
    pub(crate) async fn refusal(&self, claim: &Claim, demand: &Demand) -> Result<Option<Denial>, Error> {
        let namespace = &claim.subject.namespace;
        if self.cache.in_namespace(namespace).iter().all(|quota| quota.refusal(claim, demand).is_none()) {
            return Ok(None);
        }
        let current: List = self.cluster.get(&path::within::<ResourceQuota>(namespace)).send().await?;
        // One with an amount beyond our range is left to Kubernetes.
        let mut quotas = current.items.iter().filter_map(|it| serde_json::from_str::<Native>(it.get()).ok());
        Ok(quotas.find_map(|quota| quota.refusal(claim, demand)))
    }
}
