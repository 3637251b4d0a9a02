//! What can be said of a SpaceWebhook without a cluster.

use serde_json::Value;
use serde_json::value::to_raw_value;
use stallage_platform::AccountRecord;

use crate::record::Record;

/// Why a valid SpaceWebhook would be refused in a namespace of `owner`, whoever applies it.
pub fn objection(webhook: &Value, owner: Option<&AccountRecord>) -> Option<String> {
    let record = to_raw_value(webhook).and_then(|raw| Record::parse(&raw)).ok()?;
    record.standing(owner).err().map(|finding| finding.message)
}
