//! The finalizers that an ExternalSecret must lose.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// Stallage 0.1 set it. With it, a DELETE that names no propagation policy leaves the Secret behind.
const ORPHAN: &str = "orphan";
/// Left by External Secrets Operator, which is no longer there to remove it.
const OF_OPERATOR: &str = "externalsecrets.external-secrets.io/externalsecret-cleanup";

/// The finalizers to keep, if some must go. `is_ours` is whether Stallage syncs the ExternalSecret.
pub(crate) fn corrected(metadata: &ObjectMeta, is_ours: bool) -> Option<Vec<String>> {
    let must_go = |name: &str| match name {
        // During a deletion it stands for the caller's wish to keep the Secret.
        ORPHAN => metadata.deletion_timestamp.is_none(),
        OF_OPERATOR => is_ours,
        _ => false,
    };
    let old = metadata.finalizers.as_deref().unwrap_or_default();
    let new: Vec<String> = old.iter().filter(|name| !must_go(name)).cloned().collect();
    (new != old).then_some(new)
}
