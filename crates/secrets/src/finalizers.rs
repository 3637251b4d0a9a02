//! The finalizers of an ExternalSecret.
//!
//! Deleting a CRD deletes its objects, and with Kubernetes' `orphan` finalizer leaves what they own. The garbage
//! collector serves it, so nothing waits on Stallage. `kubectl delete` asks for a cascade, which overrides it.
//!
//! A DELETE that names no policy leaves the Secret too, and so does the garbage collector, which turns the finalizer
//! into a request to orphan. Stallage cannot tell those from a user's wish to orphan, so it deletes nothing.

use async_trait::async_trait;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};
use stallage_platform::Error;
use stallage_serving::Refusal;
use stallage_serving::admission::{Admitted, Endpoint, Review, Reviewer};

pub(crate) const ENDPOINT: Endpoint = Endpoint { name: "externalsecrets", side_effects: false };
const ORPHAN: &str = "orphan";
/// Left by External Secrets Operator, which is no longer there to remove it.
const OF_OPERATOR: &str = "externalsecrets.external-secrets.io/externalsecret-cleanup";

/// The finalizers to set, if they are not as they should be. `owns` is whether the creation policy is Owner.
pub(crate) fn corrected(metadata: &ObjectMeta, owns: bool) -> Option<Vec<String>> {
    let old = metadata.finalizers.as_deref().unwrap_or_default();
    let mut new: Vec<String> = old.iter().filter(|name| *name != OF_OPERATOR).cloned().collect();
    if owns && metadata.deletion_timestamp.is_none() && !orphans(metadata) {
        new.push(ORPHAN.into());
    }
    (new != old).then_some(new)
}

pub(crate) fn orphans(metadata: &ObjectMeta) -> bool {
    metadata.finalizers.iter().flatten().any(|name| name == ORPHAN)
}

/// Sets them as an ExternalSecret is created, which spares its first sync a write.
pub(crate) struct Presetter;

#[async_trait]
impl Reviewer for Presetter {
    async fn review(&self, review: &Review<'_>) -> Result<Admitted, Refusal> {
        #[derive(Deserialize)]
        struct Object {
            metadata: ObjectMeta,
            #[serde(default)]
            spec: Value,
        }
        let Some(object) = review.object else { return Ok(Admitted::default()) };
        let Object { metadata, spec } = serde_json::from_str(object.get()).map_err(Error::from)?;
        let owns = spec["target"]["creationPolicy"].as_str().is_none_or(|policy| policy == "Owner");
        let set = |value| json!({ "op": "add", "path": "/metadata/finalizers", "value": value });
        let patch = serde_json::from_value(corrected(&metadata, owns).map(set).into_iter().collect());
        Ok(Admitted { patch: patch.map_err(Error::from)?, ..Admitted::default() })
    }
}
