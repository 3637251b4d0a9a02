//! Removing Stallage's CRDs without what their objects own.

use anyhow::Context;
use serde_json::{Value, json};
use stallage_api::config::GroupResource;
use stallage_api::keys;
use stallage_platform::json::{self, name, namespace, text};
use stallage_platform::{Cluster, cache_key, path};

use super::registered;
use crate::client::items;
use crate::steps::Step;

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// Stallage's CRDs, but for those that are being deleted.
pub(super) async fn stored(cluster: &Cluster) -> anyhow::Result<Vec<Value>> {
    let mut definitions = registered(cluster, DEFINITIONS).await?;
    definitions.retain(|definition| definition["metadata"]["deletionTimestamp"].is_null());
    Ok(definitions)
}

/// Each object is deleted first with a request to orphan, since the deletion of its CRD would cascade. The CRD then
/// waits until the garbage collector has served those requests.
pub(super) async fn removal(cluster: &Cluster, definition: &Value) -> anyhow::Result<Vec<Step>> {
    let (spec, crd) = (&definition["spec"], name(definition));
    let served = json::items(&spec["versions"]).iter().find(|version| version["served"] == true);
    let version = text(&served.with_context(|| format!("CRD {crd} serves no version"))?["name"]);
    let resource =
        GroupResource { group: text(&spec["group"]).into(), resource: text(&spec["names"]["plural"]).into() };
    let within = |namespace: &str| path::collection(&resource, version, namespace);
    let objects = items(cluster.get(&within("")).metadata_of_each()).await;
    let orphan = |object: &Value| {
        let (kind, key) = (text(&spec["names"]["kind"]), cache_key(namespace(object), name(object)));
        let path = path::item(&within(namespace(object)), name(object));
        Step::orphan(format!("delete {kind} {key}, and keep what it owns"), path, object)
    };
    let mut steps: Vec<Step> =
        objects.with_context(|| format!("cannot list {crd}"))?.iter().map(orphan).collect();
    let (path, allowed) = (path::item(DEFINITIONS, crd), json!({ keys::ALLOW_DELETE: "true" }));
    let patch = json!({ "metadata": { "annotations": allowed } });
    steps.push(Step::merge(format!("allow the deletion of CRD {crd}"), path.clone(), patch));
    steps.push(Step::delete(format!("delete CRD {crd}"), path, definition));
    Ok(steps)
}
