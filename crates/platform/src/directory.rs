//! Namespaces and Accounts, as every capability sees them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;

use k8s_openapi::api::rbac::v1::Subject;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;
use stallage_api::config::{Account, Isolation};
use stallage_api::keys;
use stallage_serving::Caller;

use crate::Revision;
use crate::install::Installation;

#[derive(Debug)]
pub struct NamespaceRecord {
    pub name: String,
    pub uid: String,
    pub revision: Revision,
    /// The owner. It is the label's value, except that reserved namespaces have none.
    pub account: Option<String>,
    /// The Account that [`keys::LAST_ACCOUNT`] names.
    pub last_account: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub terminating: bool,
    /// The whole object. As text it takes a fifth of the memory that it would parsed.
    pub json: Box<RawValue>,
}

impl NamespaceRecord {
    pub fn parse(object: &RawValue, installation: &Installation) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Metadata {
            name: String,
            uid: String,
            resource_version: String,
            labels: BTreeMap<String, String>,
            annotations: BTreeMap<String, String>,
            deletion_timestamp: Option<IgnoredAny>,
        }

        let Object { metadata } = serde_json::from_str(object.get())?;
        let account_in = |key: &str| {
            let label = metadata.labels.get(key).filter(|account| !account.is_empty());
            label.filter(|_| !installation.reserves(&metadata.name)).cloned()
        };
        Ok(Self {
            account: account_in(keys::ACCOUNT),
            last_account: account_in(keys::LAST_ACCOUNT),
            name: metadata.name,
            uid: metadata.uid,
            revision: metadata.resource_version.parse().unwrap_or(0),
            labels: metadata.labels,
            annotations: metadata.annotations,
            terminating: metadata.deletion_timestamp.is_some(),
            json: object.to_owned(),
        })
    }

    pub fn to_json(&self) -> Value {
        serde_json::from_str(self.json.get()).unwrap_or_default()
    }

    /// The Account whose limits bind the namespace: its owner, or the last one if it has departed.
    pub fn bound_by(&self) -> Option<&str> {
        let (account, last_account) = (self.account.as_deref(), self.last_account.as_deref());
        // A label that is changed to an Account that does not exist lifts no limit.
        if self.labels.contains_key(keys::DEPARTED) {
            last_account.or(account)
        } else {
            account.or(last_account)
        }
    }

    /// The isolation that [`keys::ISOLATION`] records.
    pub fn recorded_isolation(&self) -> Isolation {
        let recorded = self.annotations.get(keys::ISOLATION);
        recorded.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub(crate) fn index_terms(&self) -> Vec<String> {
        let former = self.bound_by().filter(|former| Some(*former) != self.account.as_deref());
        self.account.clone().into_iter().chain(former.map(last_account_term)).collect()
    }
}

/// The term under which a Space is indexed once it has lost the label of `account`. No Account has such a name.
pub(crate) fn last_account_term(account: &str) -> String {
    format!("last {account}")
}

#[derive(Debug)]
pub struct AccountRecord {
    pub name: String,
    pub uid: String,
    pub members: Vec<Principal>,
    /// The whole object, with fields that [`Account`] may not know.
    pub json: Box<RawValue>,
    account: Account,
}

impl AccountRecord {
    pub fn parse(object: &RawValue) -> serde_json::Result<Self> {
        let mut account: Account = serde_json::from_str(object.get())?;
        account.metadata.managed_fields = None;
        Ok(Self {
            name: account.metadata.name.clone().unwrap_or_default(),
            uid: account.metadata.uid.clone().unwrap_or_default(),
            members: account
                .spec
                .subjects
                .iter()
                .filter_map(|subject| Principal::named_by(subject, ""))
                .collect(),
            json: object.to_owned(),
            account,
        })
    }

    /// The subjects of `spec.roleBindings`.
    pub fn guests(&self) -> impl Iterator<Item = Principal> {
        let subjects = self.spec.role_bindings.iter().flat_map(|binding| &binding.subjects);
        subjects.filter_map(|subject| Principal::named_by(subject, ""))
    }

    pub fn has_member(&self, caller: &Caller) -> bool {
        Principal::all_of(caller).any(|principal| self.members.contains(&principal))
    }

    /// Whether the Account is not being deleted. Access ends as soon as it is, whatever finalizers remain.
    pub fn is_live(&self) -> bool {
        self.metadata.deletion_timestamp.is_none()
    }

    pub(crate) fn index_terms(&self) -> Vec<String> {
        self.members.iter().map(Principal::to_string).collect()
    }
}

impl Deref for AccountRecord {
    type Target = Account;

    fn deref(&self) -> &Account {
        &self.account
    }
}

/// Someone whom a binding or an Account can name. A ServiceAccount is the user that it authenticates as.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Principal {
    User(String),
    Group(String),
}

impl Principal {
    /// A ServiceAccount with no namespace takes `binding_namespace`, as in RBAC.
    pub fn named_by(subject: &Subject, binding_namespace: &str) -> Option<Self> {
        match subject.kind.as_str() {
            "User" => Some(Self::User(subject.name.clone())),
            "Group" => Some(Self::Group(subject.name.clone())),
            "ServiceAccount" => {
                let namespace =
                    subject.namespace.as_deref().filter(|own| !own.is_empty()).unwrap_or(binding_namespace);
                Some(Self::User(format!("system:serviceaccount:{namespace}:{}", subject.name)))
            }
            _ => None,
        }
    }

    /// The namespace whose ServiceAccount this is, or whose group of all ServiceAccounts.
    pub fn service_account_namespace(&self) -> Option<&str> {
        match self {
            Self::User(name) => Some(name.strip_prefix("system:serviceaccount:")?.split_once(':')?.0),
            Self::Group(name) => name.strip_prefix("system:serviceaccounts:"),
        }
    }

    pub fn all_of(caller: &Caller) -> impl Iterator<Item = Self> {
        std::iter::once(Self::User(caller.name.clone())).chain(caller.groups.iter().cloned().map(Self::Group))
    }
}

/// The term under which Accounts are indexed by member.
impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(name) => write!(f, "user {name}"),
            Self::Group(name) => write!(f, "group {name}"),
        }
    }
}
