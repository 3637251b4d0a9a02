//! The resources that a rule may name.

use super::Faults;
use crate::config::GroupResource;
use crate::{Syntax, did_you_mean};

/// The namespaced resources of the core group, to which nothing can be added.
const CORE: [&str; 13] = [
    "configmaps",
    "endpoints",
    "events",
    "limitranges",
    "persistentvolumeclaims",
    "pods",
    "podtemplates",
    "replicationcontrollers",
    "resourcequotas",
    "secrets",
    "serviceaccounts",
    "services",
    "bindings",
];
/// Resources that people name without their group.
const GROUPED: [&str; 13] = [
    "cronjobs.batch",
    "daemonsets.apps",
    "deployments.apps",
    "horizontalpodautoscalers.autoscaling",
    "httproutes.gateway.networking.k8s.io",
    "ingresses.networking.k8s.io",
    "jobs.batch",
    "networkpolicies.networking.k8s.io",
    "poddisruptionbudgets.policy",
    "replicasets.apps",
    "rolebindings.rbac.authorization.k8s.io",
    "roles.rbac.authorization.k8s.io",
    "statefulsets.apps",
];
/// A write to these is checked against the rights of its writer, so a tenant who could change it would borrow them.
const PRIVILEGED_GROUPS: [&str; 3] = ["rbac.authorization.k8s.io", "config.kiosk.sh", "stallage.dev"];

impl Faults {
    pub(super) fn resources(&mut self, rule: &str, names: &[String]) {
        let field = format!("{rule}.resources");
        if names.is_empty() {
            self.add(&field, "name at least one resource, such as pods or deployments.apps");
        }
        for (field, name) in self.entries(&field, names) {
            let GroupResource { group, resource } = name.as_str().into();
            if !Syntax::DnsSubdomain.accepts(name) || !Syntax::DnsLabel.accepts(&resource) {
                let fix = "write the plural in lower case, such as pods or deployments.apps, with no wildcard or subresource";
                self.invalid(field, name, fix);
            } else if group.is_empty() && !CORE.contains(&name.as_str()) {
                let grouped = GROUPED.into_iter().find(|known| known.split('.').next() == Some(name));
                let hint =
                    grouped.map_or_else(|| did_you_mean(name, CORE), |known| did_you_mean(known, [known]));
                self.invalid(
                    field,
                    name,
                    format!("not a namespaced core resource; write others as resource.group{hint}"),
                );
            } else if self.by_tenant && PRIVILEGED_GROUPS.contains(&group.as_str()) {
                self.invalid(
                    field,
                    name,
                    "only an AccountPolicy may name this resource: ask an administrator",
                );
            }
        }
    }
}
