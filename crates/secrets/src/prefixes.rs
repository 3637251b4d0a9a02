//! Which keys of a store lie under an Account's prefixes. Of two Accounts' prefixes, the longer owns a key.

use crate::failure::Failure;
use crate::keyspace::Keyspace;

/// The part of one store that may be read.
pub(crate) struct Keys {
    pub(crate) keyspace: Keyspace,
    /// In comparable form, as are `others`.
    own: Vec<String>,
    /// The prefixes of other Accounts that lie within `own`.
    others: Vec<String>,
    /// The grant, in words.
    grant: String,
}

impl Keys {
    pub(crate) fn all(keyspace: Keyspace) -> Self {
        Self { keyspace, own: vec![String::new()], others: Vec::new(), grant: String::new() }
    }

    pub(crate) fn within(keyspace: Keyspace, own: &[&String], others: &[&String], grant: String) -> Self {
        let [own, others] =
            [own, others].map(|prefixes| prefixes.iter().map(|prefix| keyspace.comparable(prefix)).collect());
        Self { keyspace, own, others, grant }
    }

    /// Whether some key of the store is out of reach.
    pub(crate) fn is_fenced(&self) -> bool {
        !self.own.iter().any(String::is_empty) || !self.others.is_empty()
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
        match self.keyspace.names(&normalised).iter().find(|name| !self.owns(name)) {
            Some(name) => Err(self.refusal(&format!("key {key:?}"), name)),
            None => Ok(normalised),
        }
    }

    /// Whether a normalised key may be read.
    pub(crate) fn covers(&self, key: &str) -> bool {
        self.keyspace.names(key).iter().all(|name| self.owns(name))
    }

    /// What the keys start with that a search under `path` may return. Each must still pass [`Self::covers`].
    pub(crate) fn roots(&self, path: &str) -> Result<Vec<String>, Failure> {
        let normalised =
            self.keyspace.normalise(path).map_err(|failure| failure.at(format!("path {path:?}")))?;
        let root = self.keyspace.comparable(&normalised);
        if self.owns(&root) {
            return Ok(vec![root]);
        }
        let roots: Vec<String> =
            self.own.iter().filter(|prefix| prefix.starts_with(&root)).cloned().collect();
        if roots.is_empty() { Err(self.refusal(&format!("path {path:?}"), &root)) } else { Ok(roots) }
    }

    /// Accounts that are granted the same prefix share its keys.
    fn owns(&self, name: &str) -> bool {
        longest(&self.own, name).is_some_and(|own| Some(own) >= longest(&self.others, name))
    }

    /// It names neither another Account nor its prefix.
    fn refusal(&self, subject: &str, name: &str) -> Failure {
        let cause = if longest(&self.own, name).is_some() {
            ", since another Account is granted a longer prefix of it"
        } else {
            ""
        };
        Failure::invalid(format!(
            "{subject} is outside {}{cause}: use a key of your own, or ask an administrator to change \
             spec.secrets.stores",
            self.grant
        ))
    }
}

/// The length of the longest of `prefixes` that covers `name`.
///
/// `teams/blue` covers `teams/blue/db` and not `teams/blue-green/db`, so it counts as long as `teams/blue/`.
fn longest(prefixes: &[String], name: &str) -> Option<usize> {
    let length = |prefix: &String| {
        let (rest, is_folder) = (name.strip_prefix(prefix)?, prefix.ends_with(char::is_alphanumeric));
        (rest.is_empty() || rest.starts_with('/') || !is_folder)
            .then(|| prefix.len() + usize::from(is_folder))
    };
    prefixes.iter().filter_map(length).max()
}
