//! The resources that make pods.

use serde_json::{Value, json};

pub const PODS: &str = "pods";
pub(super) const STATEFUL_SETS: &str = "statefulsets.apps";

/// Each with the field of its pod template.
pub(super) const WORKLOADS: [(&str, &str); 5] = [
    ("deployments.apps", "spec.template"),
    (STATEFUL_SETS, "spec.template"),
    ("daemonsets.apps", "spec.template"),
    ("jobs.batch", "spec.template"),
    ("cronjobs.batch", "spec.jobTemplate.spec.template"),
];

pub(super) const CONTAINER_LISTS: [&str; 3] = ["containers", "initContainers", "ephemeralContainers"];

/// If `object` is a workload, the field of its template and a pod made from that.
pub fn pod_of(resource: &str, object: &Value) -> Option<(&'static str, Value)> {
    let (_, field) = WORKLOADS.into_iter().find(|(workload, _)| *workload == resource)?;
    let template = field.split('.').fold(object, |value, name| &value[name]);
    Some((
        field,
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"], "spec": template["spec"] }),
    ))
}
