//! Answering reviews of other people's NetworkPolicies.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::Value;
use serde_json::value::RawValue;
use stallage_api::config::Exemption;
use stallage_platform::json::name;
use stallage_platform::{Error, path};
use stallage_serving::Refusal;
use stallage_serving::admission::{Admitted, Review, Reviewer};
use tokio::time::timeout;

use crate::decide::{Opening, Policy, Selector, Space, narrow};
use crate::store::Store;
use crate::writer::Writer;

const MAX_WARNINGS: usize = 5;
/// Half of what kube-apiserver waits for a review.
const PATIENCE: Duration = Duration::from_secs(5);

/// Narrows rules that have no `from` and peers that were stored before, and refuses new peers in other Accounts.
pub(crate) struct Mutator(pub(crate) Arc<Store>);

#[async_trait]
impl Reviewer for Mutator {
    async fn review(&self, review: &Review<'_>) -> Result<Admitted, Refusal> {
        let store = &self.0;
        let Some(object) = parse(review, review.object)? else { return Ok(Admitted::default()) };
        let (sent, old) =
            (Policy::of(&object), parse(review, review.old_object)?.map(|old| Policy::of(&old)));
        let (mut wanted, mut warnings) = (sent.as_written(), Vec::new());
        if let Some(space) = locate(store, &review.namespace).await? {
            let narrowed = narrow(&space, wanted.clone(), &|selector| store.selects_others(&space, selector));
            let refused = narrowed.new_peer(&sent, old.as_ref());
            if !store.enforces() {
                warnings = match refused {
                    Some(peer) => vec![format!("isolation, once enforced, refuses this: {}", peer.refusal())],
                    None => describe(&narrowed.openings, "isolation, once enforced, narrows it"),
                };
            } else if let Some(peer) = refused {
                return Err(refuse(review, &object, peer));
            } else {
                warnings = describe(&narrowed.openings, "Stallage has narrowed it");
                wanted = narrowed.policy;
            }
        }
        let mut mutated = object.clone();
        wanted.write_to(&mut mutated);
        Ok(Admitted { patch: json_patch::diff(&object, &mutated).0, warnings, ..Admitted::default() })
    }
}

fn describe(openings: &[Opening], outcome: &str) -> Vec<String> {
    let advice = Exemption::OpenIngress.advice();
    let describe = |opening| format!("{opening}: {outcome} to keep them out. To admit them, {advice}");
    openings.iter().take(MAX_WARNINGS).map(describe).collect()
}

/// Checks the final object, since a later webhook may undo the narrowing, and withdraws Stallage's own rules
/// from its pods.
pub(crate) struct Enforcer(pub(crate) Arc<Store>);

#[async_trait]
impl Reviewer for Enforcer {
    async fn review(&self, review: &Review<'_>) -> Result<Admitted, Refusal> {
        let store = &self.0;
        let Some(object) = parse(review, review.object)?.filter(|_| store.enforces()) else {
            return Ok(Admitted::default());
        };
        let Some(space) = locate(store, &review.namespace).await? else { return Ok(Admitted::default()) };
        let narrowed =
            narrow(&space, Policy::of(&object), &|selector| store.selects_others(&space, selector));
        if let Some(opening) = narrowed.openings.first() {
            return Err(refuse(review, &object, opening));
        }
        let mut admitted = Admitted::default();
        if let Some(pods) = narrowed.policy.pods.filter(|_| !review.dry_run) {
            // A policy that closes pods is never held up: the controller withdraws the rules afterwards.
            let outcome = timeout(PATIENCE, self.withdraw(review, &object, &space, &pods)).await;
            if !matches!(outcome, Ok(Ok(()))) {
                tracing::warn!(
                    namespace = review.namespace,
                    ?outcome,
                    "cannot withdraw rules ahead of a policy"
                );
                let warning =
                    "for a moment, Stallage's own NetworkPolicies may still admit more to these pods";
                admitted.warnings.push(warning.into());
            }
        }
        Ok(admitted)
    }
}

impl Enforcer {
    async fn withdraw(
        &self,
        review: &Review<'_>,
        object: &Value,
        space: &Space,
        pods: &Selector,
    ) -> Result<(), Error> {
        let (writer, cluster) = (Writer(self.0.clone()), &self.0.platform.cluster);
        if !writer.admits_to(&review.namespace, pods) {
            return Ok(());
        }
        // A request that another webhook or a quota is about to refuse must not close any pod.
        let collection = path::within::<NetworkPolicy>(&review.namespace);
        let trial = match review.old_object {
            Some(_) => cluster.replace(&path::item(&collection, name(object)), object),
            None => cluster.create(&collection, object),
        };
        match trial.dry_run(true).metadata_only().run().await {
            Err(error) if error.is_definite() => Ok(()),
            Err(error) => Err(error),
            Ok(()) => writer.withdraw_from(&review.namespace, space, pods).await,
        }
    }
}

/// The Space of a request. It is read afresh, since a policy often follows at once on a change of its Account.
async fn locate(store: &Store, namespace: &str) -> Result<Option<Space>, Error> {
    let Some(namespace) = store.platform.read_namespace(namespace).await? else { return Ok(None) };
    let owner = match &namespace.account {
        Some(account) => store.platform.read_account(account).await?,
        None => None,
    };
    let isolation = match owner.filter(stallage_platform::AccountRecord::is_live) {
        Some(owner) => owner.spec.isolation.clone(),
        None => namespace.recorded_isolation(),
    };
    Ok(store.space(&namespace, &isolation))
}

fn parse(review: &Review<'_>, object: Option<&RawValue>) -> Result<Option<Value>, Refusal> {
    let Some(object) = object.filter(|_| review.concerns::<NetworkPolicy>()) else { return Ok(None) };
    // The typed form proves the shape that later code indexes into. The untyped one keeps newer fields.
    let object =
        serde_json::from_str::<NetworkPolicy>(object.get()).and_then(|_| serde_json::from_str(object.get()));
    object.map(Some).map_err(|error| Refusal::bad_request(format!("cannot read the NetworkPolicy: {error}")))
}

fn refuse(review: &Review<'_>, object: &Value, opening: &Opening) -> Refusal {
    Refusal::forbidden(&review.group_resource(), name(object), opening.refusal())
}
