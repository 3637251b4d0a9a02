//! AdmissionReview v1.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::time::Instant;

use async_trait::async_trait;
use axum::body::Body;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::StatusCode;
use json_patch::PatchOperation;
use k8s_openapi::api::authentication::v1::UserInfo;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use stallage_api::config::GroupResource;
use stallage_api::{Validate, schema};

use crate::metrics::{Handler, Metrics};
use crate::{Caller, Refusal, body};

/// An update of the largest object, escaped, carries 12 MB.
const MAX_REVIEW_MIB: usize = 16;

/// A path that answers reviews.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub name: &'static str,
    /// Whether a review has effects, which it must skip in a dry run.
    pub side_effects: bool,
}

/// Where reviews that only judge are answered.
pub const VALIDATE: Endpoint = Endpoint { name: "validate", side_effects: false };

/// Where reviews that may change the object are answered.
pub const MUTATE: Endpoint = Endpoint { name: "mutate", side_effects: false };

/// Judges requests. Several can share an endpoint, so each lets pass what is not its concern.
#[async_trait]
pub trait Reviewer: Send + Sync {
    async fn review(&self, review: &Review<'_>) -> Result<Admitted, Refusal>;
}

/// A request may proceed.
#[derive(Debug, Default)]
pub struct Admitted {
    pub warnings: Vec<String>,
    /// Changes to the object as it was sent, so only one reviewer of an endpoint may make any.
    pub patch: Vec<PatchOperation>,
    /// Annotations for the request's audit event.
    pub audit: BTreeMap<String, String>,
}

/// A request awaiting a verdict. It is not `Debug`, since its objects may be Secrets.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Review<'a> {
    pub uid: String,
    pub resource: ReviewedResource,
    #[serde(default)]
    pub sub_resource: String,
    #[serde(default)]
    pub namespace: String,
    #[serde(default)]
    pub name: String,
    pub operation: Operation,
    #[serde(default)]
    pub dry_run: bool,
    /// Left unparsed, so that a reviewer reads only the fields it needs.
    #[serde(borrow)]
    pub object: Option<&'a RawValue>,
    #[serde(borrow)]
    pub old_object: Option<&'a RawValue>,
    #[serde(default)]
    user_info: UserInfo,
    /// The segments of the path after the endpoint's name.
    #[serde(skip)]
    pub route: &'a [&'a str],
    /// The whole request, as JSON.
    #[serde(skip)]
    pub text: &'a str,
}

#[derive(Deserialize)]
pub struct ReviewedResource {
    #[serde(default)]
    pub group: String,
    pub version: String,
    pub resource: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Operation {
    Create,
    Update,
    Delete,
    Connect,
}

impl Review<'_> {
    pub fn group_resource(&self) -> GroupResource {
        GroupResource { group: self.resource.group.clone(), resource: self.resource.resource.clone() }
    }

    /// Who made the request, as kube-apiserver says. With `--direct-reviews`, anyone may have said it.
    pub fn caller(&self) -> Caller {
        let UserInfo { username, uid, groups, extra } = self.user_info.clone();
        Caller {
            name: username.unwrap_or_default(),
            uid,
            groups: groups.unwrap_or_default(),
            extra: extra.unwrap_or_default(),
        }
    }

    /// Whether the request is about the resource of `K`.
    pub fn concerns<K: kube::Resource<DynamicType = ()>>(&self) -> bool {
        self.resource.group == K::group(&()) && self.resource.resource == K::plural(&())
    }

    /// This request's object or old object, if it is a `K`. A [`Validator`] has refused one that cannot be read.
    pub fn decode<K: kube::Resource<DynamicType = ()> + DeserializeOwned>(
        &self,
        object: Option<&RawValue>,
    ) -> Option<K> {
        serde_json::from_str(object.filter(|_| self.concerns::<K>())?.get()).ok()
    }
}

pub(crate) async fn handle(
    endpoint: Endpoint,
    route: &[&str],
    reviewers: Vec<&dyn Reviewer>,
    body: Body,
    metrics: &Metrics,
) -> Result<Response, Refusal> {
    #[derive(Deserialize)]
    struct Envelope<'a> {
        #[serde(borrow)]
        request: &'a RawValue,
    }

    let started = Instant::now();
    let bytes = body::read(body, MAX_REVIEW_MIB).await?;
    let review = serde_json::from_slice(&bytes).and_then(|Envelope { request }| {
        Ok(Review { route, text: request.get(), ..serde_json::from_str(request.get())? })
    });
    let review = review
        .map_err(|error| Refusal::bad_request(format!("the body is not an AdmissionReview v1: {error}")))?;

    let mut all = Admitted::default();
    let mut refusal = None;
    for reviewer in reviewers {
        match reviewer.review(&review).await {
            Ok(Admitted { warnings, patch, audit }) => {
                all.warnings.extend(warnings);
                all.patch.extend(patch);
                all.audit.extend(audit);
            }
            Err(refused) => {
                refusal = Some(refused);
                break;
            }
        }
    }
    let code = refusal.as_ref().map_or(200, Refusal::code);
    metrics.record(Handler { handler: endpoint.name, verb: "review" }, code, started);
    let (resource, namespace, name) = (&review.resource.resource, &review.namespace, &review.name);
    tracing::debug!(endpoint = endpoint.name, resource, namespace, name, code, "reviewed");

    let mut response = json!({ "uid": review.uid, "allowed": refusal.is_none(), "warnings": all.warnings });
    if !all.audit.is_empty() {
        response["auditAnnotations"] = json!(all.audit);
    }
    if let Some(refusal) = refusal {
        response["status"] = refusal.to_json();
    } else if !all.patch.is_empty() {
        response["patchType"] = "JSONPatch".into();
        response["patch"] = BASE64_STANDARD.encode(json!(all.patch).to_string()).into();
    }
    let envelope =
        json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response });
    Ok(body::json(StatusCode::OK, &envelope))
}

/// Refuses objects of kind `K` that break its [`Validate`] rules.
pub struct Validator<K>(PhantomData<fn() -> K>);

impl<K> Default for Validator<K> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

#[async_trait]
impl<K: kube::Resource<DynamicType = ()> + Validate + DeserializeOwned> Reviewer for Validator<K> {
    async fn review(&self, review: &Review<'_>) -> Result<Admitted, Refusal> {
        let Some(new) = review.object.filter(|_| review.concerns::<K>()) else {
            return Ok(Admitted::default());
        };
        let parse = |raw: &RawValue| {
            serde_json::from_str::<Value>(raw.get())
                .map_err(|error| Refusal::bad_request(format!("cannot read the object: {error}")))
        };
        let (new, old) = (parse(new)?, review.old_object.map(parse).transpose()?);
        let errors = match schema::decode::<K>(&new) {
            Ok(new) => {
                let old = old.and_then(|old| schema::decode::<K>(&old).ok());
                [new.validate(), old.map(|old| new.validate_change(&old)).unwrap_or_default()].concat()
            }
            Err(error) => vec![error],
        };
        if errors.is_empty() {
            Ok(Admitted::default())
        } else {
            Err(Refusal::invalid(&K::group(&()), &K::kind(&()), &review.name, &errors))
        }
    }
}
