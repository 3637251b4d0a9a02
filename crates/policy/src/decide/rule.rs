//! A mutation as a replica keeps it.

use serde_json::Value;
use stallage_api::json::parsed_size;
use stallage_api::policy::{Mutation, PatchVerb};

#[derive(Debug)]
pub(crate) struct Rule {
    /// All but the `jsonPatch`.
    pub(crate) mutation: Mutation,
    pub(super) patch: Vec<Operation>,
}

/// One operation of a JSON patch.
#[derive(Debug)]
pub(super) struct Operation {
    pub(super) op: PatchVerb,
    pub(super) path: String,
    /// As text, since a parsed value can take a hundred times the memory.
    value: Option<Box<str>>,
    /// What the value takes once it is parsed.
    pub(super) bytes: usize,
}

impl From<Mutation> for Rule {
    fn from(mut mutation: Mutation) -> Self {
        let patch = std::mem::take(&mut mutation.json_patch).into_iter().map(|operation| {
            let value: Option<Box<str>> = operation.value.map(|value| value.to_string().into());
            Operation {
                op: operation.op,
                path: operation.path,
                bytes: value.as_deref().map_or(0, parsed_size),
                value,
            }
        });
        Self { patch: patch.collect(), mutation }
    }
}

impl Rule {
    /// Whether it sets something whatever the object says.
    pub(super) fn forces(&self) -> bool {
        self.mutation.overwrite
            || !self.patch.is_empty()
            || self.mutation.pod.as_ref().is_some_and(|pod| {
                !(pod.node_selector.is_empty()
                    && pod.tolerations.is_empty()
                    && pod.image_pull_secrets.is_empty()
                    && pod.registries.is_empty())
            })
    }
}

impl Operation {
    pub(super) fn value(&self) -> Option<Value> {
        serde_json::from_str(self.value.as_deref()?).ok()
    }
}
