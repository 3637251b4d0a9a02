//! The three patch types that are computed from the current object.

use kube::core::response::reason;
use serde_json::{Map, Value};

use super::decode;
use crate::Refusal;

const MAX_OPERATIONS: usize = 10_000;
/// Each `copy` can double the object, so what they add is limited too.
const MAX_COPIED_BYTES: usize = 3 << 20;
/// A patch can nest an object deeper than any body may be.
const MAX_DEPTH: usize = 128;
const MAX_MERGED_ITEMS: usize = 1000;
const MERGED_LISTS: [&str; 2] = ["finalizers", "ownerReferences"];

pub enum Patch {
    Json(json_patch::Patch),
    Merge(Value),
    Strategic(Value),
}

impl Patch {
    pub fn parse(media_type: &str, bytes: &[u8]) -> Result<Self, Refusal> {
        match media_type {
            "application/merge-patch+json" => decode::json(bytes).map(Self::Merge),
            "application/strategic-merge-patch+json" => {
                let patch = decode::json(bytes)?;
                // Merging lists takes quadratic time.
                let lists = patch["metadata"]
                    .as_object()
                    .into_iter()
                    .flat_map(Map::values)
                    .filter_map(Value::as_array);
                if lists.map(Vec::len).sum::<usize>() > MAX_MERGED_ITEMS {
                    return Err(too_large(&format!("merges more than {MAX_MERGED_ITEMS} list items")));
                }
                Ok(Self::Strategic(patch))
            }
            "application/json-patch+json" => {
                let patch: json_patch::Patch = serde_json::from_slice(bytes).map_err(|error| {
                    Refusal::bad_request(format!("the body is not a JSON patch: {error}"))
                })?;
                if patch.0.len() > MAX_OPERATIONS {
                    return Err(too_large(&format!("has more than {MAX_OPERATIONS} operations")));
                }
                Ok(Self::Json(patch))
            }
            other => Err(decode::unsupported_media_type(
                other,
                "application/json-patch+json, application/merge-patch+json, \
                 application/strategic-merge-patch+json or application/apply-patch+yaml",
            )),
        }
    }

    pub fn apply_to(&self, current: &Value) -> Result<Value, Refusal> {
        let mut object = current.clone();
        match self {
            Self::Json(patch) => apply_operations(&mut object, patch)?,
            Self::Merge(patch) => json_patch::merge(&mut object, patch),
            Self::Strategic(patch) => merge_strategically(&mut object, patch, false),
        }
        Ok(object)
    }
}

fn too_large(what: &str) -> Refusal {
    Refusal::new(413, reason::REQUEST_ENTITY_TOO_LARGE, format!("the patch {what}: send a smaller one"))
}

fn apply_operations(object: &mut Value, patch: &json_patch::Patch) -> Result<(), Refusal> {
    use json_patch::PatchOperation::{Add, Copy, Move, Replace};
    let mut copied = 0;
    for (index, operation) in patch.0.iter().enumerate() {
        let placed = match operation {
            Add(operation) => Some(&operation.value),
            Replace(operation) => Some(&operation.value),
            Copy(operation) => object.pointer(operation.from.as_str()),
            Move(operation) => object.pointer(operation.from.as_str()),
            _ => None,
        };
        if let Some(value) = placed {
            if matches!(operation, Copy(_) | Move(_)) {
                copied += value.to_string().len();
            }
            if copied > MAX_COPIED_BYTES || operation.path().count() + depth(value) > MAX_DEPTH {
                return Err(too_large("makes the object too large or too deep"));
            }
        }
        json_patch::patch_unsafe(object, std::slice::from_ref(operation)).map_err(|error| {
            let message =
                format!("operation {index} of the JSON patch fails at {}: {}", error.path, error.kind);
            Refusal::new(422, reason::INVALID, message)
        })?;
    }
    Ok(())
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// A merge patch with directives. Lists are replaced, except the two in `metadata` that Kubernetes merges.
fn merge_strategically(target: &mut Value, patch: &Value, in_metadata: bool) {
    let Value::Object(changes) = patch else { return target.clone_from(patch) };
    let mut fields = match target.take() {
        Value::Object(fields) if patch["$patch"] != "replace" => fields,
        _ => Map::new(),
    };
    if let Some(kept) = patch["$retainKeys"].as_array() {
        fields.retain(|name, _| kept.iter().any(|key| key == name));
    }
    for (name, change) in changes {
        if let Some(list) = name.strip_prefix("$deleteFromPrimitiveList/") {
            if let (Some(Value::Array(items)), Value::Array(gone)) = (fields.get_mut(list), change) {
                items.retain(|item| !gone.contains(item));
            }
        } else if change.is_null() || change["$patch"] == "delete" {
            fields.remove(name);
        } else if !name.starts_with('$') {
            let field = fields.entry(name).or_insert(Value::Null);
            match change {
                Value::Array(items) if in_metadata && MERGED_LISTS.contains(&name.as_str()) => {
                    merge_list(field, items);
                }
                _ => merge_strategically(field, change, name == "metadata"),
            }
        }
    }
    *target = Value::Object(fields);
}

/// Merges strings by value and owner references by UID.
fn merge_list(list: &mut Value, changes: &[Value]) {
    let mut items = list.as_array().cloned().unwrap_or_default();
    for change in changes {
        let position = items
            .iter()
            .position(|item| item == change || (item.is_object() && item["uid"] == change["uid"]));
        match (position, change["$patch"] == "delete") {
            (Some(position), true) => drop(items.remove(position)),
            (Some(position), false) => json_patch::merge(&mut items[position], change),
            (None, true) => {}
            (None, false) => items.push(change.clone()),
        }
    }
    *list = items.into();
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn patched(kind: &str, object: &Value, patch: &Value) -> Result<Value, Refusal> {
        Patch::parse(&format!("application/{kind}-patch+json"), patch.to_string().as_bytes())?
            .apply_to(object)
    }

    #[test]
    fn strategic_patches_follow_their_directives() {
        let metadata = |fields: Value| json!({ "metadata": fields });
        for (object, patch, expected) in [
            (
                json!({ "a": { "b": 1, "c": [1] } }),
                json!({ "a": { "b": null, "c": [2] } }),
                json!({ "a": { "c": [2] } }),
            ),
            (
                json!({ "a": { "b": 1 } }),
                json!({ "a": { "$patch": "replace", "c": 2 } }),
                json!({ "a": { "c": 2 } }),
            ),
            (json!({ "a": { "b": 1 } }), json!({ "a": { "$patch": "delete" } }), json!({})),
            (json!({ "a": 1, "b": 2 }), json!({ "$retainKeys": ["b"] }), json!({ "b": 2 })),
            (
                metadata(json!({ "finalizers": ["a", "b"] })),
                metadata(json!({ "finalizers": ["c"], "$deleteFromPrimitiveList/finalizers": ["a"] })),
                metadata(json!({ "finalizers": ["b", "c"] })),
            ),
            (
                metadata(json!({ "ownerReferences": [{ "uid": "1" }, { "uid": "2" }] })),
                metadata(
                    json!({ "ownerReferences": [{ "uid": "1", "$patch": "delete" }, { "uid": "2", "name": "n" }] }),
                ),
                metadata(json!({ "ownerReferences": [{ "uid": "2", "name": "n" }] })),
            ),
        ] {
            assert_eq!(patched("strategic-merge", &object, &patch), Ok(expected), "{patch}");
        }
    }

    #[test]
    fn a_json_patch_cannot_grow_without_bound() {
        let doubling: Value =
            (0..64).map(|n| json!({ "op": "copy", "from": "/a", "path": format!("/a/{n}") })).collect();
        let refusal = patched("json", &json!({ "a": { "text": "x" } }), &doubling).unwrap_err();
        assert!(refusal.to_string().contains("too large or too deep"), "{refusal}");
    }

    #[test]
    fn a_failed_test_names_the_operation() {
        let refusal =
            patched("json", &json!({ "a": 1 }), &json!([{ "op": "test", "path": "/a", "value": 2 }]))
                .unwrap_err();
        assert_eq!(refusal.code(), 422);
        assert!(refusal.to_string().starts_with("operation 0 of the JSON patch fails at /a"), "{refusal}");
    }
}
