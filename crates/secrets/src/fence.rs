//! What a namespace may reach. Nothing here asks a store, so a refusal never tells whether a key exists.

use std::collections::BTreeSet;

use reqwest::Url;
use serde_json::json;
use stallage_api::secrets::{AccountSecrets, Provider};
use stallage_platform::AccountRecord;
use stallage_platform::install::digest;

use crate::failure::Failure;
use crate::keyspace::Keyspace;
use crate::provider::{azure, kubernetes, parse_address};

pub(crate) struct Fence {
    /// `None` for a namespace that is no Account's, which is not fenced.
    pub(crate) account: Option<String>,
    is_live: bool,
    grants: AccountSecrets,
}

impl Fence {
    /// An Account that is gone, or going, is granted nothing.
    pub(crate) fn new(account: Option<String>, record: Option<&AccountRecord>) -> Self {
        let grants = record.filter(|record| record.is_live()).map(|record| record.spec.secrets.clone());
        Self { account, is_live: grants.is_some(), grants: grants.unwrap_or_default() }
    }

    /// Changes when the fence moves in one of these ClusterSecretStores.
    pub(crate) fn fingerprint(&self, stores: &BTreeSet<String>) -> String {
        let grants = self.grants.stores.iter().filter(|grant| stores.contains(&grant.name));
        let prefixes: BTreeSet<_> =
            grants.flat_map(|grant| grant.key_prefixes.iter().map(|prefix| (&grant.name, prefix))).collect();
        digest(&json!([self.account, prefixes]))
    }

    /// The keys that may be read from the ClusterSecretStore `store`.
    pub(crate) fn keys(&self, store: &str, keyspace: Keyspace) -> Result<Keys, Failure> {
        let Some(account) = &self.account else { return Ok(Keys::all(keyspace)) };
        if !self.is_live {
            return Err(Failure::invalid(format!(
                "Account {account} does not exist, so it is not granted ClusterSecretStore {store}: ask an \
                 administrator to create it, or to move this Space"
            )));
        }
        let grants: Vec<_> = self.grants.stores.iter().filter(|grant| grant.name == store).collect();
        if grants.is_empty() {
            return Err(Failure::invalid(format!(
                "Account {account} is not granted ClusterSecretStore {store}: ask an administrator to add it to \
                 spec.secrets.stores"
            )));
        }
        let prefixes: Vec<_> = grants.iter().flat_map(|grant| &grant.key_prefixes).collect();
        let refusal = format!(
            "outside the prefixes {prefixes:?} that Account {account} is granted in ClusterSecretStore {store}: use \
             a key under one of them, or ask an administrator"
        );
        let prefixes: Vec<_> = prefixes.iter().map(|prefix| keyspace.comparable(prefix)).collect();
        let is_fenced = !prefixes.iter().any(String::is_empty);
        Ok(Keys { prefixes: is_fenced.then_some(prefixes), keyspace, refusal })
    }

    /// Checks the one address that a namespace's own store chooses. All others are the clouds' own.
    pub(crate) fn check_server(&self, provider: &Provider) -> Result<(), Failure> {
        let address = if let Some(vault) = &provider.vault {
            parse_address(&vault.server)?
        } else if let Some(settings) = &provider.azurekv {
            let address = parse_address(&settings.vault_url)?;
            if azure::is_key_vault(&address) {
                return Ok(());
            }
            address
        } else if let Some(remote) = &provider.kubernetes {
            parse_address(kubernetes::canonical(&remote.server.url))?
        } else {
            return Ok(());
        };
        let Some(account) = &self.account else { return Ok(()) };
        let mut allowed =
            self.grants.endpoints.iter().filter_map(|it| Url::parse(kubernetes::canonical(it)).ok());
        if allowed.any(|endpoint| endpoint.origin() == address.origin()) {
            return Ok(());
        }
        Err(Failure::invalid(format!(
            "Account {account} may not reach {}: ask an administrator to add it to spec.secrets.endpoints",
            address.origin().ascii_serialization()
        )))
    }
}

/// The part of one store that may be read.
pub(crate) struct Keys {
    pub(crate) keyspace: Keyspace,
    /// `None` for all of it.
    prefixes: Option<Vec<String>>,
    refusal: String,
}

impl Keys {
    pub(crate) fn all(keyspace: Keyspace) -> Self {
        Self { keyspace, prefixes: None, refusal: String::new() }
    }

    pub(crate) fn is_fenced(&self) -> bool {
        self.prefixes.is_some()
    }

    /// The normalised `key`, if it may be read.
    pub(crate) fn admit(&self, key: &str, version: &str) -> Result<String, Failure> {
        // Some stores take the version in the path.
        let name = version.strip_prefix("uuid/").unwrap_or(version);
        if name.starts_with('.')
            || !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        {
            return Err(Failure::invalid(format!(
                "version {version:?} can only have letters, digits, '-', '_' and '.'"
            )));
        }
        let normalised =
            self.keyspace.normalise(key).map_err(|failure| failure.at(format!("key {key:?}")))?;
        if self.covers(&normalised) {
            Ok(normalised)
        } else {
            Err(Failure::invalid(format!("key {key:?} is {}", self.refusal)))
        }
    }

    /// Whether a normalised key may be read.
    pub(crate) fn covers(&self, key: &str) -> bool {
        let Some(prefixes) = &self.prefixes else { return true };
        self.keyspace.names(key).iter().all(|name| prefixes.iter().any(|prefix| is_under(name, prefix)))
    }

    /// What the keys start with that a search under `path` may return.
    pub(crate) fn roots(&self, path: &str) -> Result<Vec<String>, Failure> {
        let normalised =
            self.keyspace.normalise(path).map_err(|failure| failure.at(format!("path {path:?}")))?;
        let root = self.keyspace.comparable(&normalised);
        let Some(prefixes) =
            self.prefixes.as_ref().filter(|list| !list.iter().any(|prefix| is_under(&root, prefix)))
        else {
            return Ok(vec![root]);
        };
        let roots: Vec<String> =
            prefixes.iter().filter(|prefix| prefix.starts_with(&root)).cloned().collect();
        if roots.is_empty() {
            Err(Failure::invalid(format!("path {path:?} is {}", self.refusal)))
        } else {
            Ok(roots)
        }
    }
}

/// `teams/blue` covers `teams/blue/db`, and not `teams/blue-green/db`.
fn is_under(name: &str, prefix: &str) -> bool {
    name.strip_prefix(prefix).is_some_and(|rest| {
        rest.is_empty() || rest.starts_with('/') || !prefix.ends_with(char::is_alphanumeric)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;

    fn fence(grants: Value) -> Fence {
        Fence { account: Some("blue".into()), is_live: true, grants: from_value(grants).unwrap() }
    }

    fn keys(provider: &Value, prefix: &str) -> Keys {
        let fence = fence(json!({ "stores": [{ "name": "s", "keyPrefixes": [prefix] }] }));
        fence.keys("s", Keyspace::of(provider)).unwrap()
    }

    #[test]
    fn every_spelling_of_a_key_is_judged_alike() {
        let (vault, bare) = (json!({ "vault": { "path": "kv" } }), json!({ "vault": {} }));
        let (aws, ssm) = (json!({ "aws": {} }), json!({ "aws": { "service": "ParameterStore" } }));
        let (azure, nested) = (json!({ "azurekv": {} }), json!({ "vault": { "path": "blue" } }));
        for (provider, prefix, key, allowed) in [
            (&vault, "blue/", "blue/db", true),
            (&vault, "blue/", "kv/data/blue/db", true),
            (&vault, "/blue/", "/blue//db", true),
            (&vault, "blue/", "kv/data/red/db", false),
            (&vault, "blue/", "blue/../red/db", false),
            (&vault, "blue/", "blue/..%2Fred/db", false),
            (&vault, "blue/", "blue/..\\red", false),
            (&vault, "blue", "blue", true),
            (&vault, "blue", "blue-green/db", false),
            (&nested, "blue/", "blue/red/db", false),
            (&bare, "kv/blue/", "kv/data/blue/db", true),
            (&bare, "kv/blue/", "sys/blue/db", false),
            (&aws, "blue/", "arn:aws:secretsmanager:r:1:secret:blue/db-AbCdEf", true),
            (&aws, "blue/", "arn:aws:secretsmanager:r:1:secret:red/db-AbCdEf", false),
            (&aws, "blue-", "arn:aws:secretsmanager:r:1:secret:blue-AbCdEf", false),
            (&aws, "blue/", "/blue/db", false),
            (&ssm, "/blue/", "arn:aws:ssm:r:1:parameter/blue/db", true),
            (&ssm, "/blue/", "arn:aws:ssm:r:1:parameter/red/db", false),
            (&azure, "blue-", "cert/Blue-tls", true),
            (&azure, "blue-", "secret/red-db/blue-", false),
            (&azure, "blue-", "blue-x/red-db", false),
        ] {
            assert_eq!(keys(provider, prefix).admit(key, "").is_ok(), allowed, "{key} under {prefix}");
        }
        assert!(
            keys(&azure, "blue-").admit("blue-db", "../red-db").unwrap_err().to_string().contains("version")
        );
    }

    #[test]
    fn a_search_is_narrowed_to_the_grant() {
        let keys = keys(&json!({ "vault": { "path": "kv" } }), "teams/blue");
        for (path, expected) in [
            ("", Some("teams/blue")),
            ("teams/", Some("teams/blue")),
            ("kv/teams/blue/app/", Some("teams/blue/app/")),
            ("teams/red/", None),
            ("teams/blue-green/", None),
        ] {
            assert_eq!(keys.roots(path).ok(), expected.map(|root| vec![root.to_owned()]), "{path}");
        }
    }

    #[test]
    fn the_empty_prefix_means_every_key_and_an_empty_list_means_none() {
        let fence = fence(
            json!({ "stores": [{ "name": "all", "keyPrefixes": [""] }, { "name": "none", "keyPrefixes": [] }] }),
        );
        let covers = |store| fence.keys(store, Keyspace::Plain).map(|keys| keys.covers("key")).ok();
        assert_eq!(["all", "none", "other"].map(covers), [Some(true), Some(false), None]);
    }

    #[test]
    fn an_own_store_reaches_only_the_clouds_and_the_endpoints() {
        let fence = fence(json!({ "endpoints": ["https://vault.example.com"] }));
        for (provider, field, address, allowed) in [
            ("vault", "server", "https://Vault.example.com:443/", true),
            ("vault", "server", "http://vault.example.com", false),
            ("vault", "server", "https://vault.example.com:8200", false),
            ("vault", "server", "https://vault.example.com.example.net", false),
            ("vault", "server", "https://vault.example.com@example.net", false),
            ("azurekv", "vaultUrl", "https://blue.vault.azure.net/", true),
            ("azurekv", "vaultUrl", "https://example.net/.vault.azure.net", false),
        ] {
            let provider = from_value(json!({ provider: { field: address } })).unwrap();
            assert_eq!(fence.check_server(&provider).is_ok(), allowed, "{address}");
        }
    }

    #[test]
    fn a_fingerprint_follows_only_the_stores_named() {
        let print = |read: &[&str], other: &[&str]| {
            let stores =
                json!([{ "name": "read", "keyPrefixes": read }, { "name": "other", "keyPrefixes": other }]);
            fence(json!({ "stores": stores })).fingerprint(&["read".into()].into())
        };
        assert_eq!(print(&["a/", "b/"], &[]), print(&["b/", "a/"], &["c/"]));
        assert_ne!(print(&["a/", "b/"], &[]), print(&["a/"], &[]));
    }
}
