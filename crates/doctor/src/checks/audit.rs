//! An audit trail that is off, or gets nothing.

use stallage_platform::Error;
use stallage_platform::json::{items, text};

use super::{Notes, installation};
use crate::Severity;
use crate::json::named;
use crate::survey::{AUDIT_API, Survey};

const URL: &str = r#""${POSTGRES_URL:?}""#;
const SUBJECT: &str = "Audit trail";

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
    // The server knows when kube-apiserver last spoke, what it turned away, and how long a silence is too long.
    for warning in items(&survey.details.last_events.as_ref()?["warnings"]).iter().map(text) {
        if warning.starts_with("no audit event") {
            let cause = format!("audit is silent: {warning}");
            notes.add(Severity::Warning, SUBJECT, &cause, "stallage audit rollout --webhook".into());
        } else {
            notes.add(Severity::Warning, SUBJECT, warning, installation::logs(survey));
        }
    }
    Ok(())
}
