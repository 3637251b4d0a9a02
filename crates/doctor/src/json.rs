//! Reading untyped objects. What is missing reads as empty, so no object can make a check fail.

use jiff::Timestamp;
use serde_json::Value;
use stallage_platform::install::MANAGED_BY;

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn time(value: &Value) -> Option<Timestamp> {
    text(value).parse().ok()
}

pub(crate) fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub(crate) fn namespace(object: &Value) -> &str {
    text(&object["metadata"]["namespace"])
}

pub(crate) fn named<'a>(objects: &'a [Value], wanted: &str) -> Option<&'a Value> {
    objects.iter().find(|object| name(object) == wanted)
}

/// Whether a list of a rule has one of the `wanted` words, or the wildcard.
pub(crate) fn covers(words: &Value, wanted: &[&str]) -> bool {
    list(words).iter().map(text).any(|word| word == "*" || wanted.contains(&word))
}

pub(crate) fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    list(&object["status"]["conditions"]).iter().find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

pub(crate) fn is_stallage_s(object: &Value) -> bool {
    object["metadata"]["labels"][MANAGED_BY.0] == MANAGED_BY.1
}
