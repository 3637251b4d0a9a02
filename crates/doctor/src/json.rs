//! Reading untyped objects. What is missing reads as empty, so no object can make a check fail.

use jiff::Timestamp;
use serde_json::Value;
use stallage_platform::json::{name, text};

pub(crate) fn time(value: &Value) -> Option<Timestamp> {
    text(value).parse().ok()
}

pub(crate) fn named<'a>(objects: &'a [Value], wanted: &str) -> Option<&'a Value> {
    objects.iter().find(|object| name(object) == wanted)
}
