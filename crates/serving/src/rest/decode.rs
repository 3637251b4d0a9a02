//! From a request's bytes to a well-formed object.

use kube::core::response::reason;
use serde_json::{Value, json};
use stallage_api::schema::{self, UnknownField};

use super::Resource;
use super::params::{self, Params};
use crate::Refusal;

/// Errors and warnings name this many unknown fields at most.
const MAX_REPORTED: usize = 20;

/// Parses JSON, nested at most 128 deep.
pub(super) fn json(bytes: &[u8]) -> Result<Value, Refusal> {
    serde_json::from_slice(bytes)
        .map_err(|error| Refusal::bad_request(format!("the body is not valid JSON: {error}")))
}

/// Parses YAML as Kubernetes does, within the parser's limits on depth and alias expansion.
pub(super) fn yaml(bytes: &[u8]) -> Result<Value, Refusal> {
    // Most clients send JSON under YAML's media type.
    if let Ok(value) = serde_json::from_slice(bytes) {
        return Ok(value);
    }
    let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
    serde_saphyr::from_slice_with_options(bytes, options)
        .map_err(|error| Refusal::bad_request(format!("the body is not valid YAML: {error}")))
}

pub(super) fn unsupported_media_type(given: &str, accepted: &str) -> Refusal {
    let message = format!("the body of the request was in an unknown format ({given:?}): send {accepted}");
    Refusal::new(415, reason::UNSUPPORTED_MEDIA_TYPE, message)
}

/// What to do about unknown fields.
#[derive(Clone, Copy)]
pub(super) enum FieldValidation {
    Strict,
    /// The caller did not say: refuse misspellings of known fields, and warn of the rest.
    Unspecified,
    Warn,
    Ignore,
}

impl FieldValidation {
    pub(super) fn requested(params: &Params) -> Result<Self, Refusal> {
        match params.get("fieldValidation") {
            None => Ok(Self::Unspecified),
            Some("Strict") => Ok(Self::Strict),
            Some("Warn") => Ok(Self::Warn),
            Some("Ignore") => Ok(Self::Ignore),
            Some(other) => {
                let message = format!("Unsupported value: {other:?}: use Strict, Warn or Ignore");
                Err(params::invalid("WriteOptions", "fieldValidation", message))
            }
        }
    }

    fn refuses(self, resource: &Resource, unknown: &UnknownField) -> bool {
        match self {
            Self::Strict => true,
            Self::Unspecified => unknown.suggestion.is_some(),
            Self::Warn | Self::Ignore => resource.never_ignored.contains(&unknown.field.as_str()),
        }
    }
}

/// Makes `object` a well-formed object of `resource`, named `name` if the URL gave one. Returns warnings.
pub(super) fn conform(
    resource: &Resource,
    name: Option<&str>,
    object: &mut Value,
    validation: FieldValidation,
) -> Result<Vec<String>, Refusal> {
    let Resource { kind, version, .. } = resource;
    let unfit = |why: String| {
        Refusal::bad_request(format!("{kind} in version {version:?} cannot be handled as a {kind}: {why}"))
    };
    if !object.is_object() {
        return Err(unfit("the body must be an object".into()));
    }

    let unknown = schema::prune(&(resource.schema)(), object);
    let reported = || unknown.iter().take(MAX_REPORTED).map(ToString::to_string).collect::<Vec<_>>();
    if unknown.iter().any(|field| validation.refuses(resource, field)) {
        return Err(unfit(format!("strict decoding error: {}", reported().join(", "))));
    }

    for (field, expected) in [("apiVersion", resource.api_version()), ("kind", (*kind).to_owned())] {
        match &object[field] {
            Value::Null => object[field] = expected.into(),
            given if *given == *expected => {}
            given => return Err(unfit(format!("{field} is {given}, but this URL takes {expected:?}"))),
        }
    }
    for field in ["metadata", "spec"] {
        match &object[field] {
            Value::Null => object[field] = json!({}),
            Value::Object(_) => {}
            _ => return Err(unfit(format!("{field} must be an object"))),
        }
    }
    (resource.check)(object).map_err(|error| unfit(error.to_string()))?;

    // GitOps tools put a namespace on everything; Kubernetes drops it from cluster-scoped objects.
    object["metadata"].as_object_mut().and_then(|metadata| metadata.remove("namespace"));
    let given = &object["metadata"]["name"];
    if let Some(name) = name.filter(|name| given != name) {
        return Err(Refusal::bad_request(format!(
            "the name of the object ({given}) does not match the name on the URL ({name:?})"
        )));
    }
    Ok(if matches!(validation, FieldValidation::Ignore) { Vec::new() } else { reported() })
}
