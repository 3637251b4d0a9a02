//! The kinds that are not treated as the others are.

use crate::discovery::Served;

pub(super) const CRD: &str = "CustomResourceDefinition";
const RBAC: &str = "rbac.authorization.k8s.io";

impl Served {
    /// Whether deleting such an object loses data, so that it never gets an owner and is never pruned. A Space is
    /// a Namespace, and a CRD would take every team's objects of its kind.
    pub(crate) fn holds_data(&self) -> bool {
        matches!(
            (self.group(), self.kind.as_str()),
            ("", "PersistentVolumeClaim" | "PersistentVolume" | "Namespace")
                | (stallage_api::tenancy::GROUP, "Space")
                | ("apiextensions.k8s.io", CRD)
        )
    }

    pub(super) fn is_binding(&self) -> bool {
        self.group() == RBAC && matches!(self.kind.as_str(), "RoleBinding" | "ClusterRoleBinding")
    }

    pub(super) fn bindings() -> [Self; 2] {
        [("RoleBinding", true), ("ClusterRoleBinding", false)].map(|(kind, namespaced)| Self {
            api_version: format!("{RBAC}/v1"),
            kind: kind.into(),
            resource: format!("{}s", kind.to_lowercase()),
            namespaced,
            scalable: false,
            watchable: true,
        })
    }
}
