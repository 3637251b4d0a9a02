//! Rights across the cluster that no tenant should hold.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use stallage_platform::Error;
use stallage_platform::json::{covers, items, name, text};

use super::Notes;
use crate::Severity;
use crate::shell::Target;
use crate::survey::Survey;

const WRITE: &[&str] = &["create", "update", "patch"];
const EVERYONE: [&str; 3] = ["system:authenticated", "system:unauthenticated", "system:serviceaccounts"];

struct Danger {
    groups: &'static [&'static str],
    resource: &'static str,
    verbs: &'static [&'static str],
    words: &'static str,
}

const DANGERS: [Danger; 3] = [
    Danger {
        groups: &["config.kiosk.sh"],
        resource: "templates",
        verbs: WRITE,
        words: "write Templates, and so create anything with Stallage's rights",
    },
    Danger {
        groups: &["config.kiosk.sh", "tenancy.kiosk.sh"],
        resource: "accounts",
        verbs: WRITE,
        words: "write Accounts, and so grant themselves any role",
    },
    Danger {
        groups: &[""],
        resource: "namespaces",
        verbs: &["get", "list", "watch"],
        words: "read all namespaces, and so see every team's Spaces",
    },
];

impl Danger {
    /// Reading a namespace by name is a choice of an administrator's. Writing any one Template is enough.
    fn is_granted_by(&self, rule: &Value) -> bool {
        covers(&rule["apiGroups"], self.groups)
            && covers(&rule["resources"], &[self.resource])
            && covers(&rule["verbs"], self.verbs)
            && (self.verbs == WRITE || items(&rule["resourceNames"]).is_empty())
    }
}

/// Who counts as a tenant.
struct Tenants<'a> {
    /// The Account of each subject that one names.
    named: BTreeMap<String, &'a str>,
    /// The Account of each Space.
    owners: BTreeMap<&'a str, &'a str>,
}

impl<'a> Tenants<'a> {
    fn new(accounts: &'a [Value], owners: BTreeMap<&'a str, &'a str>) -> Self {
        let mut named = BTreeMap::new();
        for account in accounts {
            let holders = std::iter::once(&account["spec"]).chain(items(&account["spec"]["roleBindings"]));
            let subjects = holders.flat_map(|holder| items(&holder["subjects"]));
            named.extend(subjects.map(|subject| (spelt(subject), name(account))));
        }
        Self { named, owners }
    }

    /// `subject` in words, if it is a tenant.
    fn describe(&self, subject: &Value) -> Option<String> {
        let spelt = spelt(subject);
        if is_everyone(subject) {
            return Some(format!("everyone in {spelt}"));
        }
        let space = ["User system:serviceaccount:", "Group system:serviceaccounts:"]
            .iter()
            .find_map(|prefix| spelt.strip_prefix(prefix)?.split(':').next());
        let account = self.named.get(&spelt).or_else(|| self.owners.get(space?))?;
        Some(format!("{spelt} (of Account {account})"))
    }
}

/// One spelling for a ServiceAccount and for the user that it signs in as.
fn spelt(subject: &Value) -> String {
    match (text(&subject["kind"]), text(&subject["name"])) {
        ("ServiceAccount", name) => {
            format!("User system:serviceaccount:{}:{name}", text(&subject["namespace"]))
        }
        (kind, name) => format!("{kind} {name}"),
    }
}

/// Whether the subject of a binding is a group that every user, or every ServiceAccount, is in.
pub fn is_everyone(subject: &Value) -> bool {
    subject["kind"] == "Group" && EVERYONE.contains(&text(&subject["name"]))
}

pub(super) fn check<'a>(survey: &'a Survey, notes: &mut Notes) -> Result<(), &'a Error> {
    let lists = &survey.lists;
    let roles: BTreeMap<&str, &[Value]> =
        lists.cluster_roles.as_ref()?.iter().map(|role| (name(role), items(&role["rules"]))).collect();
    let tenants = Tenants::new(lists.accounts.as_ref()?, lists.owners()?);
    for binding in lists.cluster_bindings.as_ref()? {
        let role = text(&binding["roleRef"]["name"]);
        let rules = roles.get(role).copied().unwrap_or_default();
        let dangers = DANGERS.iter().filter(|danger| rules.iter().any(|rule| danger.is_granted_by(rule)));
        let dangers: Vec<&str> = dangers.map(|danger| danger.words).collect();
        // Kubernetes' own binding of its administrators would come back, and they need none.
        let is_tenant =
            |subject: &&Value| subject["name"] != "system:masters" && tenants.describe(subject).is_some();
        let subjects = items(&binding["subjects"]);
        let mut holders: Vec<&Value> = subjects.iter().filter(is_tenant).collect();
        if dangers.is_empty() || holders.is_empty() {
            continue;
        }
        // An administrator may well be a member of an Account too, and no fix may lock them out.
        let is_administrator = |subject: &&Value| {
            role == "cluster-admin"
                && !is_everyone(subject)
                && !spelt(subject).contains(" system:serviceaccount")
        };
        let meant = holders.iter().all(is_administrator);
        if !meant {
            holders.retain(|subject| !is_administrator(subject));
        }
        let others: Vec<&Value> = subjects.iter().filter(|subject| !holders.contains(subject)).collect();
        let holders: Vec<String> = holders.iter().filter_map(|subject| tenants.describe(subject)).collect();
        let advice = if meant {
            "That is as it should be if they administer the cluster. If not, take them out of the binding"
        } else {
            "Take that from the role, or the role from them"
        };
        let cause =
            format!("ClusterRole {role} lets {} {}. {advice}", holders.join(", "), dangers.join("; "));
        let target = Target::new("clusterrolebinding", name(binding));
        let fix = if meant {
            target.kubectl("describe")
        } else if others.is_empty() {
            target.kubectl("delete")
        } else {
            target.merge(&json!({ "subjects": others }))
        };
        notes.add(Severity::fault_if(!meant), &format!("ClusterRoleBinding {}", name(binding)), &cause, fix);
    }
    Ok(())
}
