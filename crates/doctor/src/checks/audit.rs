//! An audit trail that is off, gets nothing, or cannot store what it gets.

use stallage_platform::Error;
use stallage_platform::json::{items, text};

use super::{Notes, installation};
use crate::Severity;
use crate::json::named;
use crate::survey::{AUDIT_API, Survey};

const URL: &str = r#""${POSTGRES_URL:?}""#;
const SUBJECT: &str = "Audit trail";
/// How the server begins whatever it says about a fault of its store.
const STORE: &str = "the audit store";

/// Silence is only a warning, since a cluster that nobody uses has nothing to record.
pub(super) fn check<'a>(survey: &'a Survey, notes: &mut Notes) -> Result<(), &'a Error> {
    if !survey.lists.is_registered()? {
        return Ok(());
    }
    if named(survey.lists.api_services.as_ref()?, AUDIT_API).is_none() {
        let cause = "audit is off, so nobody can see who did what in a Space. It is on once `serve` has an --audit-store, such as postgres://USER@HOST/DATABASE";
        let fix =
            installation::reconfigure(survey, &format!("audit.store={URL}"), &format!("--audit-store {URL}"));
        notes.add(Severity::Warning, SUBJECT, cause, fix);
        return Ok(());
    }
    let mut add_fault = |words: &str| {
        let cause = format!("{words}. Events are lost until then, and all else works");
        notes.add(Severity::Fault, SUBJECT, &cause, installation::logs(survey));
    };
    let list = match &survey.details.last_events {
        Err(Error::Refused(refusal)) if refusal.to_string().starts_with(STORE) => {
            add_fault(&refusal.to_string());
            return Ok(());
        }
        list => list.as_ref()?,
    };
    let (faults, warnings): (Vec<_>, Vec<_>) =
        items(&list["warnings"]).iter().map(text).partition(|warning| warning.starts_with(STORE));
    faults.into_iter().for_each(add_fault);
    // The server knows when kube-apiserver last spoke, what it turned away, and how long a silence is too long.
    for warning in warnings {
        if warning.starts_with("no audit event") {
            let cause = format!("audit is silent: {warning}");
            notes.add(Severity::Warning, SUBJECT, &cause, "stallage audit rollout --webhook".into());
        } else {
            notes.add(Severity::Warning, SUBJECT, warning, installation::logs(survey));
        }
    }
    Ok(())
}
