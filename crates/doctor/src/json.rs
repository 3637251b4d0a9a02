//! Reading untyped objects. What is missing reads as empty, so no object can make a check fail.

use jiff::Timestamp;
use serde_json::Value;
use stallage_platform::json::{items, name, text};

pub(crate) fn time(value: &Value) -> Option<Timestamp> {
    text(value).parse().ok()
}

pub(crate) fn named<'a>(objects: &'a [Value], wanted: &str) -> Option<&'a Value> {
    objects.iter().find(|object| name(object) == wanted)
}

/// Whether a list of a rule has one of the `wanted` words, or the wildcard.
pub(crate) fn covers(words: &Value, wanted: &[&str]) -> bool {
    items(words).iter().map(text).any(|word| word == "*" || wanted.contains(&word))
}
