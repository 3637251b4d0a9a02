//! What can be said of a Space without a cluster.

use std::collections::BTreeMap;

use serde_json::Value;
use stallage_api::{FieldError, Syntax};
use stallage_platform::AccountRecord;
use stallage_platform::install::Installation;

use super::create::{RESERVED_NAME, prefix_objection};
use super::metadata::Metadata;
use super::update::tenant_objection;

/// What creating a Space would come to.
pub struct Preview {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// Why nobody could create it.
    pub fault: Option<FieldError>,
    /// Why only an administrator could, and what would be ignored.
    pub warnings: Vec<String>,
}

/// Previews a well-formed `space`.
pub fn preview(
    space: &Value,
    name: &str,
    owner: Option<&AccountRecord>,
    installation: &Installation,
) -> Preview {
    let requested = Metadata::requested_by(space);
    let metadata = requested.clone().with_internal_keys_of(&Metadata::default()).owned_by(owner);
    let unfit = installation
        .reserves(name)
        .then(|| RESERVED_NAME.to_owned())
        .or_else(|| prefix_objection(owner?, name))
        .map(|why| FieldError::new("metadata.name", why));
    let mut warnings = requested.overridden_in(&metadata);
    warnings.extend(
        owner.and_then(|owner| {
            tenant_objection(owner, (&Value::Null, &Metadata::default()), (space, &metadata))
        }),
    );
    let Metadata { labels, annotations } = metadata;
    Preview { labels, annotations, fault: Syntax::DnsLabel.check("metadata.name", name).or(unfit), warnings }
}
