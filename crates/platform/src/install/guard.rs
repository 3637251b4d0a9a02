//! Guards: ValidatingAdmissionPolicies, which kube-apiserver enforces even while Stallage is down.

use serde_json::{Value, json};

use super::{Installation, owned_namespaces};

const API_VERSION: &str = "admissionregistration.k8s.io/v1";

/// One rule about Accounts' namespaces, or about the objects in them.
pub struct Guard {
    pub name: &'static str,
    /// A `resourceRules` entry without `apiVersions`.
    pub rule: Value,
    /// A label that the objects must have, before or after the change.
    pub object_label: Option<&'static str>,
    /// A label that the namespace must have, beyond being an Account's.
    pub namespace_label: Option<&'static str>,
    pub variables: Vec<(&'static str, String)>,
    /// CEL that is true if the request may pass.
    pub allowed: &'static str,
    pub message: &'static str,
}

impl Guard {
    /// The variable `clusterWide`, the one rule of all guards: rights held across the cluster pass, rights from inside a Space do not.
    const CLUSTER_WIDE: &'static str = "\
        {'CREATE': ['create'], 'CONNECT': ['create'], 'UPDATE': ['update', 'patch'], 'DELETE': ['delete', 'deletecollection']}\
        [request.operation].exists(verb, authorizer.group(request.resource.group).resource(request.resource.resource)\
        .subresource(request.?subResource.orValue('')).check(verb).allowed())";

    /// The policy and its binding.
    pub fn manifests(mut self, installation: &Installation) -> Vec<Value> {
        let exists = |key: &str| json!({ "key": key, "operator": "Exists" });
        self.rule["apiVersions"] = json!(["*"]);
        let mut constraints = json!({ "resourceRules": [self.rule] });
        if self.rule["scope"] == "Namespaced" {
            let mut selector = owned_namespaces();
            if let Value::Array(expressions) = &mut selector["matchExpressions"] {
                expressions.extend(self.namespace_label.map(exists));
            }
            constraints["namespaceSelector"] = selector;
        }
        if let Some(label) = self.object_label {
            constraints["objectSelector"] = json!({ "matchExpressions": [exists(label)] });
        }
        let variables = std::iter::once(("clusterWide", Self::CLUSTER_WIDE.to_owned())).chain(self.variables);
        policy(
            self.name,
            &json!({
                "matchConstraints": constraints,
                "matchConditions": [installation.unreserved_expression()],
                "variables": variables.map(|(name, expression)| json!({ "name": name, "expression": expression })).collect::<Value>(),
                "validations": [{ "reason": "Forbidden", "message": self.message, "expression": self.allowed }],
            }),
        )
    }
}

pub(super) fn policy(name: &str, spec: &Value) -> Vec<Value> {
    let metadata = json!({ "name": name });
    let binding = json!({ "policyName": name, "validationActions": ["Deny"] });
    vec![
        json!({ "apiVersion": API_VERSION, "kind": "ValidatingAdmissionPolicy", "metadata": metadata, "spec": spec }),
        json!({ "apiVersion": API_VERSION, "kind": "ValidatingAdmissionPolicyBinding", "metadata": metadata, "spec": binding }),
    ]
}
