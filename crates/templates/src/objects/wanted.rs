//! A manifest, completed with its place, its owner and Stallage's marks.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kube::{Resource, ResourceExt};
use serde_json::{Map, Value, json};
use stallage_api::config::{InventoryEntry, Template};
use stallage_api::{Syntax, keys};
use stallage_platform::install::digest;
use stallage_platform::path;

use super::Claimant;
use crate::discovery::Served;
use crate::{namespace_of, path_of};

pub(super) const RESOURCE_POLICY: &str = "helm.sh/resource-policy";

pub(super) struct Wanted {
    pub(super) served: Arc<Served>,
    pub(super) entry: InventoryEntry,
    pub(super) manifest: Value,
    /// Of all but the instance's name, so that two instances can tell that they want the same.
    pub(super) digest: String,
    pub(super) owner: Option<Owner>,
    pub(super) redirected_from: Option<String>,
}

pub(super) struct Owner {
    pub(super) path: String,
    pub(super) uid: String,
    reference: Value,
}

impl Owner {
    fn new<K: Resource<DynamicType = ()>>(object: &K, path: String) -> Self {
        let uid = object.uid().unwrap_or_default();
        let reference = json!({
            "apiVersion": K::api_version(&()), "kind": K::kind(&()), "name": object.name_any(), "uid": uid,
            "controller": true, "blockOwnerDeletion": true,
        });
        Self { path, uid, reference }
    }
}

impl Wanted {
    pub(super) fn new(
        claimant: &Claimant<'_>,
        served: Arc<Served>,
        mut manifest: Value,
        target_namespaces: &[String],
    ) -> Result<Self, String> {
        let (instance, written) = (claimant.instance, manifest["metadata"].take());
        let own = namespace_of(instance);
        let name = written["name"].as_str().filter(|name| Syntax::PathSegment.accepts(name));
        let name =
            name.ok_or_else(|| format!("a {} has no valid metadata.name: {}", served.kind, written["name"]))?;
        let named =
            written["namespace"].as_str().filter(|named| served.namespaced && ![own, ""].contains(named));
        let (namespace, redirected_from) = match named {
            _ if !served.namespaced => ("", None),
            Some(named) if target_namespaces.iter().any(|target| target == named) => (named, None),
            named => (own, named.map(str::to_owned)),
        };

        let mut metadata = json!({ "name": name, "labels": map(&written["labels"])?, "annotations": map(&written["annotations"])? });
        if served.namespaced {
            metadata["namespace"] = namespace.into();
        }
        if written["finalizers"].is_array() {
            metadata["finalizers"] = written["finalizers"].clone();
        }
        let owner = match claimant.template {
            _ if outlives(claimant, &served, &metadata["annotations"], namespace == own) => None,
            _ if namespace == own => Some(Owner::new(instance, path_of(instance))),
            template => {
                template.map(|template| Owner::new(template, path::of::<Template>(&template.name_any())))
            }
        };
        if let Some(owner) = &owner {
            metadata["ownerReferences"] = json!([owner.reference]);
        }
        if claimant.mandatory && namespace == own {
            metadata["labels"][keys::PROTECTED] = "true".into();
        }
        metadata["labels"][keys::TEMPLATED] = "true".into();
        metadata["annotations"][keys::TEMPLATE] = instance.spec.template.as_str().into();
        manifest["metadata"] = metadata;
        normalize(&mut manifest)?;
        let digest = digest(&manifest);
        manifest["metadata"]["annotations"][keys::APPLIED] = digest.as_str().into();
        manifest["metadata"]["annotations"][keys::INSTANCE] = claimant.key.into();

        let mut entry = InventoryEntry::default();
        (entry.api_version, entry.kind) = (served.api_version.clone(), served.kind.clone());
        (entry.namespace, entry.name) = (namespace.to_owned(), name.to_owned());
        entry.scalable_as = if served.scalable { served.resource.clone() } else { String::new() };
        Ok(Self { served, entry, manifest, digest, owner, redirected_from })
    }

    pub(super) fn path(&self) -> String {
        path::item(&self.served.collection(&self.entry.namespace), &self.entry.name)
    }
}

/// Whether an object with these `annotations` stays when its instance goes, and so gets no owner.
fn outlives(claimant: &Claimant<'_>, served: &Served, annotations: &Value, is_inside: bool) -> bool {
    // A tenant writes the annotations of an optional instance, and has no say outside the Space.
    let by_instance = (is_inside || claimant.mandatory)
        && claimant.instance.annotations().get(keys::NO_OWNER).is_some_and(|value| value == "true");
    let is_asked =
        by_instance || annotations[RESOURCE_POLICY] == "keep" || annotations[keys::NO_OWNER] == "true";
    served.holds_data() || (is_asked && (is_inside || !served.is_binding()))
}

/// Labels or annotations, without those that only Stallage may set: a parameter may have supplied them.
fn map(written: &Value) -> Result<Map<String, Value>, String> {
    let mut entries = match written {
        Value::Null => Map::new(),
        Value::Object(entries) => entries.clone(),
        _ => return Err("metadata.labels and metadata.annotations must be maps".into()),
    };
    entries.retain(|key, _| {
        ![keys::PROTECTED, keys::MANDATORY, keys::INSTANCE, keys::APPLIED, keys::WITHDRAWN]
            .contains(&key.as_str())
    });
    Ok(entries)
}

/// Leaves only fields that are stored as they are applied, since only those can be pruned and watched.
fn normalize(manifest: &mut Value) -> Result<(), String> {
    let is_secret = manifest["apiVersion"] == "v1" && manifest["kind"] == "Secret";
    let Some(fields) = manifest.as_object_mut() else { return Ok(()) };
    fields.retain(|field, value| field != "status" && !value.is_null());
    if !is_secret {
        return Ok(());
    }
    let mut data = Map::new();
    for field in ["data", "stringData"] {
        // kube-apiserver's own refusal would quote the value.
        let not_text = || format!("every value in a Secret's {field} must be a string");
        let Some(entries) = fields.remove(field) else { continue };
        for (key, value) in entries.as_object().ok_or_else(not_text)? {
            let text = if value.is_null() { "" } else { value.as_str().ok_or_else(not_text)? };
            data.insert(
                key.clone(),
                if field == "data" { text.into() } else { BASE64_STANDARD.encode(text).into() },
            );
        }
    }
    fields.extend((!data.is_empty()).then(|| ("data".to_owned(), data.into())));
    Ok(())
}
