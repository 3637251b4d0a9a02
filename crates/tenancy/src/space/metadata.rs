//! Which labels and annotations a Space must have, and which its tenants may set.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use stallage_api::config::AccountSpace;
use stallage_api::{Pattern, keys};
use stallage_platform::{AccountRecord, NamespaceRecord, Platform, SpaceDraft};

/// Keys in or under these domains change how Kubernetes or Stallage treats a namespace.
const RESERVED_DOMAINS: [&str; 4] = ["kubernetes.io", "k8s.io", "kiosk.sh", "stallage.dev"];
/// The bookkeeping of kubectl and Helm, which no allow-list should have to mention.
const FREE: [&str; 7] = [
    "kubectl.kubernetes.io/*",
    "kubernetes.io/change-cause",
    // kube-apiserver sets it, whatever is sent.
    "kubernetes.io/metadata.name",
    "applyset.kubernetes.io/part-of",
    "app.kubernetes.io/managed-by",
    "meta.helm.sh/*",
    "helm.sh/*",
];

/// Kubernetes takes twice this. The rest is room for the Account's own.
const MAX_ANNOTATIONS_KIB: usize = 128;

type Entries = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Metadata {
    pub(super) labels: Entries,
    pub(super) annotations: Entries,
}

/// The value of [`keys::TEMPLATE_KEYS`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct TemplateKeys {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    labels: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    annotations: Vec<String>,
}

impl From<&NamespaceRecord> for Metadata {
    fn from(namespace: &NamespaceRecord) -> Self {
        Self { labels: namespace.labels.clone(), annotations: namespace.annotations.clone() }
    }
}

impl Metadata {
    /// What a well-formed Space asks for.
    pub(super) fn requested_by(space: &Value) -> Self {
        Self::deserialize(&space["metadata"]).unwrap_or_default()
    }

    /// This with Stallage's own keys as they are in `stored`, whatever was asked.
    pub(super) fn with_internal_keys_of(mut self, stored: &Self) -> Self {
        for (own, stored) in
            [(&mut self.labels, &stored.labels), (&mut self.annotations, &stored.annotations)]
        {
            own.retain(|key, _| !keys::is_internal(key));
            own.extend(
                stored
                    .iter()
                    .filter(|(key, _)| keys::is_internal(key))
                    .map(|(key, value)| (key.clone(), value.clone())),
            );
        }
        // A Pod Security label that Stallage raised stays, unless the request names it.
        let raised = stored.annotations.get(keys::POD_SECURITY).map_or("", String::as_str);
        for (key, value) in stored.labels.iter().filter(|(key, _)| raised.contains(&format!("{key:?}:{{"))) {
            self.labels.entry(key.clone()).or_insert_with(|| value.clone());
        }
        self
    }

    /// This with what other capabilities put on every Space of `owner`.
    pub(super) fn marked(mut self, platform: &Platform, name: &str, owner: Option<&AccountRecord>) -> Self {
        if let Some(owner) = owner {
            let Self { labels, annotations } = &mut self;
            platform.space_setup.mark(SpaceDraft { name, owner, labels, annotations });
        }
        self
    }

    /// This as it must be under `owner`, or under none: what an earlier template set is withdrawn.
    pub(super) fn owned_by(mut self, owner: Option<&AccountRecord>) -> Self {
        let earlier =
            self.annotations.remove(keys::TEMPLATE_KEYS).and_then(|text| serde_json::from_str(&text).ok());
        let TemplateKeys { labels, annotations } = earlier.unwrap_or_default();
        self.labels.retain(|key, _| !labels.contains(key) && key != keys::SUSPENDED && key != keys::ACCOUNT);
        self.annotations.retain(|key, _| !annotations.contains(key));
        let Some(account) = owner else {
            for key in [keys::RESERVATION, keys::INITIALIZING, keys::TEMPLATE_FAILURE, keys::PROTECTED_SCALE]
            {
                self.annotations.remove(key);
            }
            return self;
        };

        let template = &account.spec.space.space_template.metadata;
        self.labels.extend(template.labels.clone());
        self.annotations.extend(template.annotations.clone());
        if !template.labels.is_empty() || !template.annotations.is_empty() {
            let [labels, annotations] =
                [&template.labels, &template.annotations].map(|map| map.keys().cloned().collect());
            let taken = serde_json::json!(TemplateKeys { labels, annotations });
            self.annotations.insert(keys::TEMPLATE_KEYS.into(), taken.to_string());
        }
        if account.spec.suspended {
            self.labels.insert(keys::SUSPENDED.into(), "true".into());
        }
        self.labels.insert(keys::ACCOUNT.into(), account.name.clone());
        self.labels.insert(keys::LAST_ACCOUNT.into(), account.name.clone());
        self
    }

    /// Marks a Space that is becoming `owner`'s as not usable yet, if `owner` has mandatory instances.
    pub(super) fn await_furnishing(&mut self, owner: Option<&AccountRecord>) {
        if owner.is_some_and(|owner| !owner.spec.space.template_instances.is_empty()) {
            self.annotations.insert(keys::INITIALIZING.into(), "true".into());
        }
    }

    /// What to try when `wanted` is refused as a whole: its labels, and failing that the suspension alone.
    pub(super) fn steps_towards(&self, wanted: &Self) -> [Self; 2] {
        let mut suspension = self.clone();
        suspension.labels.remove(keys::SUSPENDED);
        suspension
            .labels
            .extend(wanted.labels.get(keys::SUSPENDED).map(|value| (keys::SUSPENDED.into(), value.clone())));
        [Self { labels: wanted.labels.clone(), annotations: self.annotations.clone() }, suspension]
    }

    /// Says what was asked for here, but is otherwise in `outcome`.
    pub(super) fn overridden_in(&self, outcome: &Self) -> Vec<String> {
        let maps = [
            ("label", &self.labels, &outcome.labels),
            ("annotation", &self.annotations, &outcome.annotations),
        ];
        let overridden = maps.into_iter().flat_map(|(noun, asked, outcome)| {
            asked
                .iter()
                .filter(|(key, value)| outcome.get(*key) != Some(value))
                .map(move |(key, _)| (noun, key))
        });
        overridden
            .map(|(noun, key)| format!("{noun} {key} is decided by the Account, so your value is ignored"))
            .collect()
    }

    pub(super) fn without(mut self, other: &Self) -> Self {
        self.labels.retain(|key, _| !other.labels.contains_key(key));
        self.annotations.retain(|key, _| !other.annotations.contains_key(key));
        self
    }

    /// Says which of these keys, whose removal was asked for, are still in `outcome`.
    pub(super) fn kept_in(&self, outcome: &Self) -> Vec<String> {
        let labels = self.labels.keys().filter(|key| outcome.labels.contains_key(*key));
        let annotations = self.annotations.keys().filter(|key| outcome.annotations.contains_key(*key));
        labels.chain(annotations).map(|key| format!("{key} is decided by the Account, so it stays")).collect()
    }

    /// Why a tenant may not change `self` into `new`. Keys that stay as they are need no permission.
    pub(super) fn objection_to(&self, new: &Self, rules: &AccountSpace) -> Option<String> {
        let size = |metadata: &Self| {
            metadata.annotations.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
        };
        if size(new) > size(self).max(MAX_ANNOTATIONS_KIB << 10) {
            return Some(format!(
                "the annotations of a Space may take {MAX_ANNOTATIONS_KIB} KiB: keep large values in a ConfigMap"
            ));
        }
        let template = &rules.space_template.metadata;
        let maps = [
            ("label", "allowedLabels", &self.labels, &new.labels, &template.labels, &rules.allowed_labels),
            (
                "annotation",
                "allowedAnnotations",
                &self.annotations,
                &new.annotations,
                &template.annotations,
                &rules.allowed_annotations,
            ),
        ];
        maps.into_iter().find_map(|(noun, list, old, new, template, allowed)| {
            let keys: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
            let mut changed = keys.into_iter().filter(|key| old.get(*key) != new.get(*key));
            let key = changed.find(|key| {
                !keys::is_internal(key)
                    && !template.contains_key(*key)
                    && !is_allowed(key, allowed.as_deref())
            })?;
            let cause = match (reserved_domain(key), allowed.as_deref()) {
                (Some(_), _) => "is reserved".to_owned(),
                (None, Some([]) | None) => format!("is not allowed, like any other {noun}"),
                (None, Some(patterns)) => {
                    format!(
                        "is not among those allowed ({})",
                        patterns.iter().map(Pattern::as_str).collect::<Vec<_>>().join(", ")
                    )
                }
            };
            Some(format!(
                "{noun} {key:?} {cause}: ask an administrator to add it to the Account's spec.space.{list}"
            ))
        })
    }
}

fn is_allowed(key: &str, allowed: Option<&[Pattern]>) -> bool {
    if FREE.iter().any(|free| Pattern::from(*free).matches(key)) {
        return true;
    }
    let mut matching = allowed.into_iter().flatten().filter(|pattern| pattern.matches(key));
    match reserved_domain(key) {
        // A bare `*` is no decision to hand over Pod Security or node selection.
        Some(domain) => matching.any(|pattern| pattern.as_str().contains(domain)),
        None => allowed.is_none() || matching.next().is_some(),
    }
}

fn reserved_domain(key: &str) -> Option<&'static str> {
    // Annotation keys are valid in any case.
    let prefix = key.split_once('/')?.0.to_ascii_lowercase();
    let is_under = |domain: &&str| {
        prefix.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    RESERVED_DOMAINS.into_iter().find(is_under)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn account(name: &str, spec: &Value) -> AccountRecord {
        let account = json!({ "metadata": { "name": name }, "spec": spec });
        AccountRecord::parse(&serde_json::value::to_raw_value(&account).unwrap()).unwrap()
    }

    fn labelled(labels: &Value) -> Metadata {
        Metadata::requested_by(&json!({ "metadata": { "labels": labels } }))
    }

    #[test]
    fn allow_lists_and_reserved_domains() {
        const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
        for (key, allowed, expected) in [
            ("team", None, true),
            ("team", Some(vec![]), false),
            ("app.example.com/x", Some(vec!["app.example.com/*"]), true),
            ("other.example.com/x", Some(vec!["app.example.com/*"]), false),
            (ENFORCE, None, false),
            (ENFORCE, Some(vec!["*"]), false),
            (ENFORCE, Some(vec!["pod-security.kubernetes.io/*"]), true),
            ("KIOSK.sh/x", None, false),
            ("notk8s.io/x", None, true),
            ("app.kubernetes.io/managed-by", Some(vec![]), true),
        ] {
            let patterns = allowed.map(|list| list.into_iter().map(Pattern::from).collect::<Vec<_>>());
            assert_eq!(is_allowed(key, patterns.as_deref()), expected, "{key} {patterns:?}");
        }
    }

    #[test]
    fn only_changed_keys_are_judged_and_removal_is_a_change() {
        let rules = AccountSpace::default();
        let old = labelled(&json!({ "k8s.io/set-by-admin": "x" }));
        assert_eq!(
            old.objection_to(&labelled(&json!({ "k8s.io/set-by-admin": "x", "team": "a" })), &rules),
            None
        );
        assert!(
            old.objection_to(&Metadata::default(), &rules)
                .unwrap()
                .starts_with(r#"label "k8s.io/set-by-admin" is reserved"#)
        );
    }

    #[test]
    fn a_change_of_owner_withdraws_the_old_template_and_keeps_the_rest() {
        let template = |labels| json!({ "space": { "spaceTemplate": { "metadata": { "labels": labels } } } });
        let (blue, red) = (
            account("blue", &template(json!({ "tier": "gold" }))),
            account("red", &json!({ "suspended": true })),
        );
        let own = labelled(&json!({ "mine": "1", "tier": "platinum" }));

        let in_blue = own.clone().owned_by(Some(&blue));
        assert_eq!(
            json!(in_blue.labels),
            json!({ "mine": "1", "tier": "gold", keys::ACCOUNT: "blue", keys::LAST_ACCOUNT: "blue" })
        );
        assert_eq!(
            own.overridden_in(&in_blue),
            ["label tier is decided by the Account, so your value is ignored"]
        );
        assert_eq!(in_blue.clone().owned_by(Some(&blue)), in_blue);

        let in_red = in_blue.owned_by(Some(&red));
        assert_eq!(
            in_red,
            labelled(
                &json!({ "mine": "1", keys::ACCOUNT: "red", keys::LAST_ACCOUNT: "red", keys::SUSPENDED: "true" })
            )
        );
        assert_eq!(in_red.owned_by(None), labelled(&json!({ "mine": "1", keys::LAST_ACCOUNT: "red" })));
    }
}
