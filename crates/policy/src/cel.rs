//! Rules in CEL, as the ValidatingAdmissionPolicies that kube-apiserver runs.

use serde_json::{Value, json};
use stallage_api::FieldError;
use stallage_api::policy::{Action, CelRule};
use stallage_platform::install::{Installation, Reach};

use crate::decide::{PODS, Policy};
use crate::routing;

const API_VERSION: &str = "admissionregistration.k8s.io/v1";

/// The name of the ValidatingAdmissionPolicy for one rule.
pub(crate) fn name(policy: &Policy, index: usize) -> String {
    format!("stallage-policy.{}.{index}", policy.id.name)
}

pub(crate) fn rules(policy: &Policy) -> &[CelRule] {
    policy.enforce.as_ref().map(|enforce| &enforce.cel[..]).unwrap_or_default()
}

/// For each rule a policy, after the bindings that confine it to the Spaces within `reach`.
pub(crate) fn manifests(installation: &Installation, policy: &Policy, reach: &Reach) -> Vec<Value> {
    let selector = policy.namespace_selector.clone().unwrap_or_default();
    let action: Action = policy.enforce.as_ref().map(|enforce| enforce.action).unwrap_or_default();
    let objects = rules(policy).iter().enumerate().flat_map(|(index, rule)| {
        let name = name(policy, index);
        let resource_rules = rule.resources.iter().map(|resource| {
            let routes: &[&str] = if resource == PODS { &["ephemeralcontainers", "resize", "status"] } else { &["status"] };
            let mut rule = routing::rule(resource, routes);
            (rule["apiVersions"], rule["scope"]) = (json!(["*"]), json!("Namespaced"));
            rule
        });
        let failed = rule.message.clone().unwrap_or_else(|| format!("failed expression: {}", rule.expression));
        // A message must fit on one line.
        let message = format!("{}: {}", policy.id, failed.split_whitespace().collect::<Vec<_>>().join(" "));
        let spec = json!({
            "matchConstraints": { "resourceRules": resource_rules.collect::<Value>(), "namespaceSelector": selector },
            "matchConditions": [
                installation.unreserved_expression(),
                { "name": "relevant", "expression": routing::RELEVANT },
            ],
            "validations": [{ "reason": "Forbidden", "message": message, "expression": lenient(&rule.expression) }],
        });
        let object = |kind: &str, name: &str, spec: Value| {
            json!({ "apiVersion": API_VERSION, "kind": kind, "metadata": { "name": name }, "spec": spec })
        };
        let binding = |(prefix, spaces): (&str, Value)| {
            let resources = json!({ "namespaceSelector": spaces });
            let spec = json!({ "policyName": name, "validationActions": [action], "matchResources": resources });
            object("ValidatingAdmissionPolicyBinding", &format!("{prefix}{name}"), spec)
        };
        let mut objects: Vec<Value> = reach.selectors().into_iter().map(binding).collect();
        objects.push(object("ValidatingAdmissionPolicy", &name, spec));
        objects
    });
    objects.collect()
}

/// `expression`, or else the old object failed it too. Line breaks end any comment in it.
fn lenient(expression: &str) -> String {
    format!("(\n{expression}\n) || (oldObject != null && [oldObject].exists(object, !(\n{expression}\n)))")
}

/// An object that kube-apiserver accepts only if every rule compiles, both as written and as it will be run.
pub(crate) fn trial(rules: &[CelRule]) -> Value {
    let expressions = rules.iter().flat_map(|rule| [rule.expression.clone(), lenient(&rule.expression)]);
    let rule =
        json!({ "apiGroups": [""], "apiVersions": ["v1"], "resources": [PODS], "operations": ["CREATE"] });
    json!({
        "metadata": { "generateName": "stallage-trial-" },
        "spec": {
            "matchConstraints": { "resourceRules": [rule] },
            "validations": expressions.map(|expression| json!({ "expression": expression, "message": "trial" })).collect::<Value>(),
        },
    })
}

/// kube-apiserver's objections to a [`trial`], as faults of the AccountPolicy: the first for each rule.
pub(crate) fn faults(objections: impl Iterator<Item = FieldError>) -> Vec<FieldError> {
    let mut faults: Vec<FieldError> = objections.collect();
    for fault in &mut faults {
        let position = fault.field.split(['[', ']']).nth(1).and_then(|index| index.parse::<usize>().ok());
        fault.field = position
            .map_or("spec.enforce.cel".into(), |at| format!("spec.enforce.cel[{}].expression", at / 2));
    }
    faults.dedup_by(|later, first| later.field == first.field);
    faults
}
