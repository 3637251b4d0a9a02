//! Guards and webhook configurations that are missing, or are not as Stallage wrote them.

use std::collections::BTreeSet;

use serde_json::Value;
use stallage_platform::Error;
use stallage_platform::install::{Reach, SET, is_edited, is_managed, is_tenants};
use stallage_platform::json::{items, name, text};

use super::Notes;
use super::installation::start;
use crate::Severity;
use crate::json::named;
use crate::survey::Survey;

/// The guards that every installation has, each with what tenants can do without it.
const GUARDS: [(&str, &str); 11] = [
    ("stallage-namespaces", "relabel their namespaces, and so leave their Account"),
    ("stallage-objects", "change and delete protected objects"),
    ("stallage-pod-templates", "have controllers make protected objects for them"),
    ("stallage-suspended", "write while their Account is suspended"),
    ("stallage-scale", "scale protected workloads"),
    ("stallage-instance-status", "write the status of TemplateInstances"),
    ("stallage-isolation-pods", "run pods on the control plane"),
    ("stallage-isolation-services", "take over the traffic to any address"),
    ("stallage-isolation-bindings", "open their Spaces to everyone"),
    ("stallage-withdrawn", "give access back to those who have left"),
    ("stallage-leaving", "bind those who are leaving"),
];

pub(super) fn check<'a>(survey: &'a Survey, notes: &mut Notes) -> Result<(), &'a Error> {
    let lists = &survey.lists;
    if !lists.is_registered()? {
        return Ok(());
    }
    let (policies, bindings) = (lists.policies.as_ref()?, lists.policy_bindings.as_ref()?);
    // A guard is also known by whichever of its objects is left. Those of a set come and go with tenants' policies.
    let is_guard = |object: &&Value| is_managed(object) && object["metadata"]["labels"][SET].is_null();
    let bound = bindings.iter().filter(is_guard).map(|binding| text(&binding["spec"]["policyName"]));
    let guards: BTreeSet<&str> = GUARDS
        .iter()
        .map(|(guard, _)| *guard)
        .chain(policies.iter().filter(is_guard).map(name))
        .chain(bound)
        .collect();
    for guard in guards.iter().filter(|guard| **guard != "stallage-probe") {
        let Some(why) = flaw(guard, policies, bindings) else { continue };
        let known = GUARDS.iter().find(|(known, _)| known == guard);
        let freedom = known.map_or("do what it refuses", |(_, freedom)| freedom);
        let cause = format!("{why}, so tenants may be able to {freedom}. A replica that starts puts it back");
        notes.add(Severity::Fault, &format!("ValidatingAdmissionPolicy {guard}"), &cause, start(survey));
    }

    let in_sets = policies.iter().chain(bindings).filter(|object| !is_guard(object));
    let others = in_sets.chain(lists.configurations.as_ref()?);
    for object in others.filter(|object| is_managed(object) && !is_tenants(object) && is_edited(object)) {
        let cause = "it was edited, so requests may escape what Stallage enforces. A replica that starts puts it back";
        notes.add(
            Severity::Fault,
            &format!("{} {}", text(&object["kind"]), name(object)),
            cause,
            start(survey),
        );
    }
    Ok(())
}

fn flaw(guard: &str, policies: &[Value], bindings: &[Value]) -> Option<String> {
    let Some(policy) = named(policies, guard) else { return Some("it is missing".into()) };
    if policy["spec"]["failurePolicy"] == "Ignore" {
        return Some("its failurePolicy is Ignore".into());
    }
    let selectors = Reach::AllAccountsBut(BTreeSet::new()).selectors();
    let names: Vec<String> = selectors.iter().map(|(prefix, _)| format!("{prefix}{guard}")).collect();
    let own: Vec<&Value> = names.iter().filter_map(|name| named(bindings, name)).collect();
    if named(bindings, guard).is_none() || own.iter().copied().any(is_weakened) {
        return Some("no binding makes it deny".into());
    }
    if is_edited(policy) {
        return Some("it was edited".into());
    }
    if let Some(binding) = own.iter().find(|binding| is_edited(binding)) {
        return Some(format!("its binding {} was edited", name(binding)));
    }
    // A guard about Spaces has more bindings, for those that have departed.
    let is_about_spaces = own.iter().any(|binding| binding["spec"]["matchResources"].is_object());
    let missing = names.iter().find(|name| is_about_spaces && named(bindings, name).is_none());
    missing.map(|name| format!("its binding {name} is missing"))
}

/// Whether somebody took `Deny` from a binding. With `--isolation=warn`, Stallage itself leaves it out of some.
fn is_weakened(binding: &Value) -> bool {
    let is_own = |entry: &Value| {
        entry["manager"] == "stallage" && entry["fieldsV1"]["f:spec"]["f:validationActions"].is_object()
    };
    !items(&binding["spec"]["validationActions"]).contains(&"Deny".into())
        && !items(&binding["metadata"]["managedFields"]).iter().any(is_own)
}
