//! Pod Security levels. Kubernetes enforces them by a namespace's labels, so a policy only keeps those raised.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use stallage_api::keys;
use stallage_api::policy::{Action, PodSecurityLevel};
use stallage_serving::Refusal;

use crate::decide::{Labels, Policy, Violation};
use crate::store::Site;

const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
const WARN: &str = "pod-security.kubernetes.io/warn";
const AUDIT: &str = "pod-security.kubernetes.io/audit";

/// A label that was raised, as [`keys::POD_SECURITY`] remembers it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Raised {
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<String>,
    to: String,
}

pub(crate) fn level_of(policy: &Policy) -> Option<(Action, PodSecurityLevel)> {
    policy.enforce.as_ref().and_then(|rules| Some((rules.action, rules.pod_security?)))
}

pub(crate) fn is_enforced_by(policy: &Policy) -> bool {
    matches!(level_of(policy), Some((Action::Deny, _)))
}

fn name(level: PodSecurityLevel) -> &'static str {
    match level {
        PodSecurityLevel::Baseline => "baseline",
        PodSecurityLevel::Restricted => "restricted",
    }
}

fn meets(label: Option<&String>, level: PodSecurityLevel) -> bool {
    label.is_some_and(|label| label == name(level) || label == name(PodSecurityLevel::Restricted))
}

/// Whether the Account's `spaceTemplate` sets `label`. Raising it then would start a fight with tenancy.
fn is_templated(site: &Site, label: &str) -> bool {
    site.account
        .as_ref()
        .is_some_and(|account| account.spec.space.space_template.metadata.labels.contains_key(label))
}

/// The merge patch of metadata that brings the namespace's labels in line with `policies`, if they are not.
pub(crate) fn patch(site: &Site, policies: &[Arc<Policy>]) -> Option<Value> {
    let mut demands = BTreeMap::new();
    for (action, level) in
        policies.iter().filter(|_| site.namespace.account.is_some()).filter_map(|policy| level_of(policy))
    {
        // Only the warning tells of a workload's template.
        let labels: &[&str] = match action {
            Action::Deny => &[ENFORCE, WARN],
            Action::Warn => &[WARN],
            Action::Audit => &[AUDIT],
        };
        for label in labels {
            demands.entry(*label).and_modify(|known| *known = level.max(*known)).or_insert(level);
        }
    }
    let remembered = site.namespace.annotations.get(keys::POD_SECURITY).map(String::as_str);
    plan(&site.namespace.labels, remembered, &demands, |label| is_templated(site, label))
}

fn plan(
    labels: &Labels,
    remembered: Option<&str>,
    demands: &BTreeMap<&str, PodSecurityLevel>,
    is_templated: impl Fn(&str) -> bool,
) -> Option<Value> {
    let earlier: BTreeMap<String, Raised> =
        remembered.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let (mut changes, mut raised) = (BTreeMap::new(), BTreeMap::new());
    for label in [ENFORCE, WARN, AUDIT].into_iter().filter(|label| !is_templated(label)) {
        let current = labels.get(label);
        // What an administrator has set since is theirs.
        let own = earlier
            .get(label)
            .filter(|raised| Some(&raised.to) == current)
            .map_or(current, |raised| raised.from.as_ref());
        let demanded = demands.get(label).filter(|level| !meets(own, **level)).map(|level| name(*level));
        if let Some(level) = demanded {
            raised.insert(label.to_owned(), Raised { from: own.cloned(), to: level.into() });
        }
        let wanted = demanded.or(own.map(String::as_str));
        if wanted != current.map(String::as_str) {
            changes.insert(label, wanted);
        }
    }
    let memory = (!raised.is_empty()).then(|| json!(raised).to_string());
    (!changes.is_empty() || raised != earlier)
        .then(|| json!({ "labels": changes, "annotations": { keys::POD_SECURITY: memory } }))
}

/// Keeps a new pod out of a namespace whose label is too low for Kubernetes to have judged it rightly.
pub(crate) fn check(site: &Site, policies: &[Arc<Policy>]) -> Result<Vec<Violation>, Refusal> {
    let label = site.namespace.labels.get(ENFORCE);
    let unmet = policies.iter().filter(|_| site.namespace.account.is_some()).filter_map(|policy| {
        match level_of(policy) {
            Some((Action::Deny, level)) if !meets(label, level) => Some((policy, name(level))),
            _ => None,
        }
    });
    let violation = |(policy, level): (&Arc<Policy>, &str)| {
        if !is_templated(site, ENFORCE) {
            let namespace = &site.namespace.name;
            let message =
                format!("{} has yet to raise the Pod Security level of {namespace}; try again", policy.id);
            return Err(Refusal::unavailable(message));
        }
        Ok(Violation {
            policy: policy.id.clone(),
            action: Action::Deny,
            field: format!("namespace label {ENFORCE}"),
            value: label.cloned(),
            problem: format!("is below {level}: ask an administrator to change the Account's spaceTemplate"),
        })
    };
    unmet.map(violation).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The label after each step, which may first set it by hand, and then demands a level or none.
    fn history(steps: &[(Option<&str>, Option<PodSecurityLevel>)]) -> Vec<Value> {
        let mut metadata = json!({ "labels": {} });
        let step = |&(by_hand, level): &(Option<&str>, Option<PodSecurityLevel>)| {
            by_hand.iter().for_each(|value| metadata["labels"][ENFORCE] = json!(value));
            let demands = level.map(|level| (ENFORCE, level)).into_iter().collect();
            let plan = |metadata: &Value| {
                let labels = serde_json::from_value(metadata["labels"].clone()).unwrap();
                plan(&labels, metadata["annotations"][keys::POD_SECURITY].as_str(), &demands, |_| false)
            };
            let patch = plan(&metadata).unwrap_or_else(|| json!({}));
            json_patch::merge(&mut metadata, &patch);
            assert_eq!(plan(&metadata), None, "one patch is enough");
            metadata["labels"][ENFORCE].clone()
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn a_level_is_raised_never_lowered_and_given_back() {
        let (baseline, restricted) = (Some(PodSecurityLevel::Baseline), Some(PodSecurityLevel::Restricted));
        assert_eq!(history(&[(None, baseline), (None, None)]), [json!("baseline"), Value::Null]);
        assert_eq!(
            history(&[(Some("privileged"), restricted), (None, baseline), (None, None)]),
            ["restricted", "baseline", "privileged"]
        );
        assert_eq!(
            history(&[
                (None, baseline),
                (Some("privileged"), baseline),
                (Some("restricted"), baseline),
                (None, None)
            ]),
            ["baseline", "baseline", "restricted", "restricted"]
        );
    }
}
