//! `config.kiosk.sh/v1alpha1`: the kinds that are stored as custom resources.

mod account;
mod quota;
mod resource_name;
mod scope;

pub use account::{
    Account, AccountNamespace, AccountQuotaSummary, AccountRoleBinding, AccountSpace, AccountSpec,
    AccountStatus, NamedQuotaUsage, SpaceTemplate, SpaceTemplateMetadata,
};
pub use quota::{AccountQuota, AccountQuotaSpec, AccountQuotaStatus, NamespaceUsage, Quota, QuotaUsage};
pub use resource_name::{GroupResource, ResourceName};
pub use scope::{Scope, ScopeOperator, ScopeRequirement, ScopeSelector};
