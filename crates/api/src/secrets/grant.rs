//! What an Account may reach.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{FieldError, Syntax};

/// The outside secrets that an Account's Spaces may reach.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct AccountSecrets {
    /// The ClusterSecretStores that its ExternalSecrets may use. Unset: none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stores: Vec<StoreGrant>,
    /// The servers that its own SecretStores may name beside the clouds' own, each as `https://HOST` with an
    /// optional port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<String>,
}

/// The use of one ClusterSecretStore.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct StoreGrant {
    /// The name of the ClusterSecretStore.
    pub name: String,
    /// What keys must start with, such as teams/blue/ or blue-. A prefix that ends in a letter or digit
    /// covers that key and the folder of that name. Unset: every key. Empty: none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_prefixes: Option<Vec<String>>,
}

impl AccountSecrets {
    pub(crate) fn faults(&self) -> Vec<FieldError> {
        let mut errors = Vec::new();
        for (index, grant) in self.stores.iter().enumerate() {
            let field = format!("spec.secrets.stores[{index}]");
            errors.extend(Syntax::DnsSubdomain.check(format!("{field}.name"), &grant.name));
            for prefix in grant.key_prefixes.iter().flatten().filter(|prefix| prefix.contains(['*', '%'])) {
                let message =
                    format!("Invalid value: {prefix:?}: a prefix is plain text, such as teams/blue/");
                errors.push(FieldError::new(format!("{field}.keyPrefixes"), message));
            }
        }
        for (index, endpoint) in self.endpoints.iter().enumerate() {
            let authority = endpoint.strip_prefix("https://").or_else(|| endpoint.strip_prefix("http://"));
            let authority = authority.unwrap_or_default().trim_end_matches('/');
            if authority.is_empty() || authority.contains(['/', '?', '#', '@', '*', '\\', ' ']) {
                let message = format!("Invalid value: {endpoint:?}: write https://HOST or https://HOST:PORT");
                errors.push(FieldError::new(format!("spec.secrets.endpoints[{index}]"), message));
            }
        }
        errors
    }
}
