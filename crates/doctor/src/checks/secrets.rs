//! What External Secrets Operator goes on syncing after a grant was withdrawn.

use std::collections::BTreeMap;

use serde_json::value::to_raw_value;
use stallage_platform::json::{name, namespace, text};
use stallage_platform::{AccountRecord, Error};

use super::Notes;
use crate::Severity;
use crate::shell::Target;
use crate::survey::Survey;

pub(super) fn check<'a>(survey: &'a Survey, notes: &mut Notes) -> Result<(), &'a Error> {
    let lists = &survey.lists;
    if !lists.secrets_are_external()? {
        return Ok(());
    }
    let (objects, owners) = (survey.details.secrets.as_ref()?, lists.owners()?);
    let parse = |account| AccountRecord::parse(&to_raw_value(account).ok()?).ok();
    let accounts: BTreeMap<&str, Option<AccountRecord>> =
        lists.accounts.as_ref()?.iter().map(|account| (name(account), parse(account))).collect();
    let stores =
        |wanted: &str| objects.iter().find(|it| it["kind"] == "ClusterSecretStore" && name(it) == wanted);
    for object in objects {
        let Some(account) = owners.get(namespace(object)) else { continue };
        let record = accounts.get(account).and_then(Option::as_ref);
        if let Some(why) = stallage_secrets::offline::overreach(object, account, record, &stores) {
            let kind = text(&object["kind"]);
            let cause = format!(
                "External Secrets Operator still acts on it, though it would be refused today: {why}"
            );
            let target =
                Target::within(namespace(object), &format!("{kind}.external-secrets.io"), name(object));
            let subject = format!("{kind} {}/{}", namespace(object), name(object));
            notes.add(Severity::Fault, &subject, &cause, target.kubectl("delete"));
        }
    }
    Ok(())
}
