//! What an ExternalSecret has put in a Secret.
//!
//! Each writer leaves an annotation that lists its keys, with a digest of their values. So drift shows in the
//! Secret alone, also to a new leader, and several ExternalSecrets can merge into one Secret.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use stallage_api::keys;
use stallage_api::secrets::{CreationPolicy, GROUP, is_token_type};
use stallage_platform::install::digest;

use crate::content::Content;
use crate::failure::Failure;
use crate::reach::Reach;
use crate::records::ExternalRecord;

/// External Secrets Operator's label, so that what selects its Secrets goes on working.
pub(crate) const MANAGED: &str = "reconcile.external-secrets.io/managed";
const ANNOTATION_PREFIX: &str = "secrets.stallage.dev/";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Claim {
    /// The ExternalSecret's name.
    pub(crate) by: String,
    /// Whether keys that no one claims are removed.
    exclusive: bool,
    /// The UID of the Secret's controller, if that is the ExternalSecret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) owner: Option<String>,
    pub(crate) keys: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    labels: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    annotations: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reach: Option<Reach>,
    digest: String,
}

impl Claim {
    fn all_on(secret: &Secret) -> Vec<Self> {
        let claims = secret.annotations().iter().filter(|(key, _)| key.starts_with(ANNOTATION_PREFIX));
        let parse = |(key, text): (&String, &String)| {
            serde_json::from_str(text).ok().filter(|claim: &Self| claim.annotation() == *key)
        };
        claims.filter_map(parse).collect()
    }

    /// All that it lists, each name with the number of its list.
    fn names(&self) -> impl Iterator<Item = (usize, &String)> {
        let lists = [&self.keys, &self.labels, &self.annotations].into_iter().enumerate();
        lists.flat_map(|(list, names)| names.iter().map(move |name| (list, name)))
    }

    fn measure(&self, secret: &Secret) -> String {
        let data: Vec<_> =
            self.keys.iter().map(|key| secret.data.as_ref().and_then(|data| data.get(key))).collect();
        let labels: Vec<_> = self.labels.iter().map(|key| secret.labels().get(key)).collect();
        let annotations: Vec<_> = self.annotations.iter().map(|key| secret.annotations().get(key)).collect();
        let shape = self.exclusive.then(|| (kind(secret), secret.immutable == Some(true)));
        digest(&json!([secret.namespace(), secret.name_any(), data, labels, annotations, shape]))
    }

    /// `has_strays` is whether the Secret has keys that no one claims.
    fn is_intact(&self, secret: &Secret, has_strays: bool) -> bool {
        self.digest == self.measure(secret)
            && (self.owner.is_none() || self.owner.as_ref() == controller(secret).map(|owner| &owner.uid))
            && !(self.exclusive && has_strays)
    }

    fn annotation(&self) -> String {
        format!("{ANNOTATION_PREFIX}{}", digest(&self.by.as_str().into()))
    }
}

/// What is kept of a Secret that a sync has written.
pub(crate) struct SecretRecord {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// Each with whether the Secret is still as it says.
    pub(crate) claims: Vec<(Claim, bool)>,
}

impl SecretRecord {
    pub(crate) fn parse(object: &RawValue) -> serde_json::Result<Self> {
        serde_json::from_str(object.get()).map(|secret| Self::of(&secret))
    }

    pub(crate) fn of(secret: &Secret) -> Self {
        let all = Claim::all_on(secret);
        let claimed: BTreeSet<&String> = all.iter().flat_map(|claim| &claim.keys).collect();
        let has_strays = secret.data.iter().flat_map(BTreeMap::keys).any(|key| !claimed.contains(key));
        // Syncs never list a name twice. A tenant could list its largest value thousands of times, to have it copied.
        let mut seen = BTreeSet::new();
        let mut claims = Vec::with_capacity(all.len());
        for claim in &all {
            let is_plausible = claim.names().all(|name| seen.insert(name));
            claims.push((claim.clone(), is_plausible && claim.is_intact(secret, has_strays)));
        }
        Self { namespace: secret.namespace().unwrap_or_default(), name: secret.name_any(), claims }
    }

    pub(crate) fn claimants(&self) -> Vec<String> {
        self.claims.iter().map(|(claim, _)| format!("{}/{}", self.namespace, claim.by)).collect()
    }

    pub(crate) fn claim(&self, by: &str) -> Option<&Claim> {
        self.claims.iter().map(|(claim, _)| claim).find(|claim| claim.by == by)
    }

    pub(crate) fn intact_claim(&self, by: &str) -> Option<&Claim> {
        self.claims.iter().find(|(claim, intact)| claim.by == by && *intact).map(|(claim, _)| claim)
    }
}

fn kind(secret: &Secret) -> &str {
    secret.type_.as_deref().unwrap_or("Opaque")
}

pub(crate) fn controller(secret: &Secret) -> Option<&OwnerReference> {
    secret.owner_references().iter().find(|owner| owner.controller == Some(true))
}

/// Stallage passes every guard, so it must keep off these by itself.
pub(crate) fn check_writable(secret: &Secret) -> Result<(), Failure> {
    if secret.labels().contains_key(keys::PROTECTED) {
        Err(Failure::invalid("it is managed for the Account: choose another target.name"))
    } else if is_token_type(kind(secret)) {
        Err(Failure::invalid("it is a token Secret, which is never synced: choose another target.name"))
    } else {
        Ok(())
    }
}

/// The Secret that `external` makes of `live`. `is_active` says whether another ExternalSecret still targets it.
pub(crate) fn plan(
    external: &ExternalRecord,
    content: &Content,
    reach: Option<&Reach>,
    live: Option<&Secret>,
    is_active: impl Fn(&str) -> bool,
) -> Result<Secret, Failure> {
    let target = &external.object.spec.target;
    let mut claim = Claim {
        by: external.name().into(),
        exclusive: matches!(target.creation_policy, CreationPolicy::Owner | CreationPolicy::Orphan),
        owner: (target.creation_policy == CreationPolicy::Owner).then(|| external.uid().into()),
        keys: content.data.keys().cloned().collect(),
        labels: content.labels.keys().filter(|key| *key != MANAGED).cloned().collect(),
        annotations: content.annotations.keys().cloned().collect(),
        reach: reach.cloned(),
        digest: String::new(),
    };
    let mut secret = live.cloned().unwrap_or_default();
    check_writable(&secret)?;
    (secret.metadata.namespace, secret.metadata.name) =
        (Some(external.namespace().into()), Some(external.target().into()));
    let mut data = secret.data.take().unwrap_or_default();

    let (mut kept, mut labels, mut annotations) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for old in Claim::all_on(&secret) {
        if old.by == claim.by {
            old.keys.iter().for_each(|key| drop(data.remove(key)));
            old.labels.iter().for_each(|key| drop(secret.labels_mut().remove(key)));
            old.annotations.iter().for_each(|key| drop(secret.annotations_mut().remove(key)));
        } else if !is_active(&old.by) {
            secret.annotations_mut().remove(&old.annotation());
        } else if (old.exclusive && claim.exclusive)
            || old.keys.iter().any(|key| content.data.contains_key(key))
        {
            return Err(Failure::invalid(format!(
                "ExternalSecret {} writes it already: choose another target.name, or merge other keys",
                old.by
            )));
        } else {
            kept.extend(old.keys);
            labels.extend(old.labels);
            annotations.extend(old.annotations);
        }
    }
    // What both set stays the first one's, or they would take turns for ever.
    claim.labels.retain(|key| !labels.contains(key));
    claim.annotations.retain(|key| !annotations.contains(key));
    data.retain(|key, _| !claim.exclusive || kept.contains(key));
    data.extend(content.data.iter().map(|(key, value)| (key.clone(), ByteString(value.clone()))));
    secret.data = Some(data).filter(|data| !data.is_empty());
    secret.labels_mut().extend(claim.labels.iter().map(|key| (key.clone(), content.labels[key].clone())));
    secret.labels_mut().insert(MANAGED.into(), "true".into());
    secret
        .annotations_mut()
        .extend(claim.annotations.iter().map(|key| (key.clone(), content.annotations[key].clone())));
    set_owner(&mut secret, external, claim.owner.is_some(), &is_active)?;

    let wanted = target.template.as_ref().map(|template| &template.r#type).filter(|kind| !kind.is_empty());
    if let Some(live) = live {
        if wanted.is_some_and(|wanted| wanted != kind(live)) {
            return Err(Failure::invalid(format!(
                "its type is {}, which cannot change: delete it to have it made anew",
                kind(live)
            )));
        } else if live.immutable == Some(true) && live.data.iter().flatten().ne(secret.data.iter().flatten())
        {
            return Err(Failure::invalid(
                "it is immutable, and the values have changed: delete it to have it made anew",
            ));
        }
    }
    secret.type_ = secret.type_.or(wanted.cloned());
    secret.immutable = target.immutable.then_some(true).or(secret.immutable);
    claim.digest = claim.measure(&secret);
    secret.annotations_mut().insert(claim.annotation(), json!(claim).to_string());
    Ok(secret)
}

fn set_owner(
    secret: &mut Secret,
    external: &ExternalRecord,
    owns: bool,
    is_active: impl Fn(&str) -> bool,
) -> Result<(), Failure> {
    let is_former = |owner: &OwnerReference| {
        owner.kind == "ExternalSecret" && (owner.name == external.name() || !is_active(&owner.name))
    };
    let mut owners = secret.metadata.owner_references.take().unwrap_or_default();
    owners.retain(|owner| if owner.uid == external.uid() { owns } else { !(owns && is_former(owner)) });
    if owns && owners.iter().all(|owner| owner.uid != external.uid()) {
        if let Some(other) = owners.iter().find(|owner| owner.controller == Some(true)) {
            let (kind, name) = (&other.kind, &other.name);
            return Err(Failure::invalid(format!(
                "{kind} {name} owns it: choose another target.name, or creationPolicy Merge"
            )));
        }
        owners.push(OwnerReference {
            api_version: format!("{GROUP}/v1"),
            kind: "ExternalSecret".into(),
            name: external.name().into(),
            uid: external.uid().into(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        });
    }
    secret.metadata.owner_references = Some(owners).filter(|owners| !owners.is_empty());
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::value::to_raw_value;

    use super::*;

    fn write(name: &str, policy: &str, key: &str, live: Option<&Secret>) -> Result<Secret, Failure> {
        let object = json!({
            "metadata": { "namespace": "n", "name": name, "uid": name },
            "spec": { "target": { "name": "s", "creationPolicy": policy } },
        });
        let external = ExternalRecord::parse(&to_raw_value(&object).unwrap()).unwrap();
        let content = Content {
            data: [(key.into(), name.into())].into(),
            labels: [("by".into(), name.into())].into(),
            ..Content::default()
        };
        plan(&external, &content, None, live, |_| true)
    }

    #[test]
    fn writers_of_one_secret_settle_or_are_refused() {
        let owned = write("a", "Owner", "one", None).unwrap();
        let shared = write("b", "Merge", "two", Some(&owned)).unwrap();
        assert!(SecretRecord::of(&shared).claims.iter().map(|(_, intact)| *intact).eq([true, true]));
        assert_eq!(write("a", "Owner", "one", Some(&shared)).unwrap(), shared);
        assert_eq!(write("b", "Merge", "two", Some(&shared)).unwrap(), shared);
        for (policy, key) in [("Orphan", "three"), ("Merge", "one")] {
            let refusal = write("c", policy, key, Some(&shared)).unwrap_err().to_string();
            assert!(refusal.contains("writes it already"), "{refusal}");
        }
    }

    #[test]
    fn a_claim_that_lists_a_key_twice_is_not_measured() {
        let mut secret = write("a", "Owner", "one", None).unwrap();
        let mut claim = Claim::all_on(&secret).remove(0);
        claim.keys.push("one".into());
        claim.digest = claim.measure(&secret);
        secret.annotations_mut().insert(claim.annotation(), json!(claim).to_string());
        assert_eq!(SecretRecord::of(&secret).intact_claim("a"), None);
    }

    #[test]
    fn a_stray_key_is_drift_only_to_an_exclusive_writer() {
        for (policy, intact) in [("Owner", false), ("Orphan", false), ("CreateOrMerge", true)] {
            let mut secret = write("a", policy, "one", None).unwrap();
            secret.data.get_or_insert_default().insert("stray".into(), ByteString::default());
            assert_eq!(SecretRecord::of(&secret).intact_claim("a").is_some(), intact, "{policy}");
            assert_eq!(
                write("a", policy, "one", Some(&secret)).unwrap().data.unwrap().contains_key("stray"),
                intact
            );
        }
    }
}
