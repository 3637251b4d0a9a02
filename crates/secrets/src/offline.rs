//! What can be said of the three kinds without asking a cluster.

use serde_json::Value;
use stallage_api::FieldError;
use stallage_platform::AccountRecord;
use stallage_platform::json::text;

use crate::fence::Fence;
use crate::keyspace::Keyspace;
use crate::spec::{self, check_entries, check_store, check_target};

/// Finds a ClusterSecretStore by name.
pub type Stores<'a, 'b> = &'b dyn Fn(&str) -> Option<&'a Value>;

/// What is wrong with `object` by itself.
pub fn faults(object: &Value) -> Vec<FieldError> {
    let kind = text(&object["kind"]);
    let namespace = (kind == "SecretStore").then(|| text(&object["metadata"]["namespace"]));
    spec::faults(kind, &object["spec"], namespace)
}

/// Why an ExternalSecret or a SecretStore would be refused in a Space of `owner`, where Stallage syncs.
pub fn objection(object: &Value, owner: &AccountRecord, stores: Stores<'_, '_>) -> Option<String> {
    let target = check_target(&object["spec"]).err().map(|failure| failure.to_string());
    target.or_else(|| breach(object, &Fence::new(Some(owner.name.clone()), Some(owner)), stores, false))
}

/// How one that is stored reaches beyond today's grants, where External Secrets Operator syncs and nothing else
/// looks at it again.
pub fn overreach(
    object: &Value,
    account: &str,
    record: Option<&AccountRecord>,
    stores: Stores<'_, '_>,
) -> Option<String> {
    // A store that is missing has nothing to reach.
    let find = |name: &str| stores(name).or(Some(&Value::Null));
    breach(object, &Fence::new(Some(account.into()), record), &find, true)
}

fn breach(object: &Value, fence: &Fence, stores: Stores<'_, '_>, is_last_check: bool) -> Option<String> {
    let keyspace = |name: &str| stores(name).map(|store| Keyspace::of(&store["spec"]["provider"]));
    let verdict = if object["kind"] == "SecretStore" {
        check_store(&object["spec"], fence)
    } else {
        check_entries(&object["spec"], fence, &keyspace, is_last_check)
    };
    verdict.err().map(|failure| failure.to_string())
}
