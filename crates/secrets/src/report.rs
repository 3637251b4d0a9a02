//! Telling users how a sync went.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;
use stallage_api::secrets::{Binding, ExternalSecret, ExternalSecretSpec, ExternalSecretStatus};
use stallage_platform::status::{self, Finding};
use stallage_platform::{Error, Revision, revision_in};

use crate::Shared;
use crate::failure::Failure;
use crate::lanes::Lane;
use crate::records::ExternalRecord;
use crate::writer::Writer;

const HELD_BACK: &str = "secret synced before the last edit, which refreshPolicy CreatedOnce or a zero \
                         refreshInterval holds back: delete the Secret, or refresh OnChange, to apply it";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Written,
    Unchanged,
    /// Nothing was fetched, since nothing called for it.
    NotDue,
    /// A search found nothing, and the deletion policy keeps the Secret.
    Retained,
    Deleted,
    Missing,
}

pub(crate) async fn tell(
    shared: &Shared,
    lane: &Lane,
    synced: &ExternalRecord,
    outcome: &Result<Outcome, Failure>,
) -> Result<(), Error> {
    let turn = lane.reports.acquire().await;
    // Boxed, so that those who wait take little memory.
    let replaced = Box::pin(write(shared, lane, synced, outcome)).await?;
    drop(turn);
    if let Some(before) = replaced {
        shared.records.externals.await_write(&synced.key, before).await;
    }
    Ok(())
}

/// Returns the revision that was replaced, if any was.
async fn write(
    shared: &Shared,
    lane: &Lane,
    synced: &ExternalRecord,
    outcome: &Result<Outcome, Failure>,
) -> Result<Option<Revision>, Error> {
    // If it has changed meanwhile, it is queued again.
    let is_same = |now: &Arc<ExternalRecord>| now.uid() == synced.uid() && now.version == synced.version;
    let Some(external) = shared.records.externals.get(&synced.key).filter(is_same) else { return Ok(None) };
    let metadata = Writer { shared, external: &external }.remove_leftovers(true).await?;
    let old = external.object.status.clone().unwrap_or_default();
    // Whole seconds, as they are stored.
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
    let new = next_status(&external, &old, outcome, now);
    if new == old {
        return Ok(None);
    }
    let (cluster, before) = (&shared.platform.cluster, revision_in(&metadata));
    if !external.is_ready() && outcome.is_ok() && !lane.may_announce() {
        let change = status::merge_patch(&json!(old), &json!(new));
        let patch = json!({ "metadata": { "resourceVersion": metadata.resource_version }, "status": change });
        cluster.merge(&format!("{}/status", external.path()), &patch).metadata_only().run().await?;
    } else {
        let object = ExternalSecret { metadata, spec: ExternalSecretSpec::default(), status: None };
        status::report(cluster, &object, &old, &new).await?;
    }
    Ok(Some(before))
}

fn next_status(
    external: &ExternalRecord,
    old: &ExternalSecretStatus,
    outcome: &Result<Outcome, Failure>,
    now: Timestamp,
) -> ExternalSecretStatus {
    let (mut new, generation) = (old.clone(), external.object.metadata.generation);
    new.observed_generation = generation;
    let finding = match outcome {
        Ok(Outcome::NotDue) if old.synced_resource_version != external.version => {
            Finding::ready("SecretSynced", HELD_BACK)
        }
        Ok(Outcome::NotDue)
            if external.is_ready() && old.conditions.iter().all(|it| it.message != HELD_BACK) =>
        {
            return new;
        }
        Ok(Outcome::NotDue) => Finding::ready("SecretSynced", "secret synced"),
        Ok(Outcome::Written | Outcome::Unchanged) => {
            external.target().clone_into(&mut new.binding.insert(Binding::default()).name);
            Finding::ready("SecretSynced", "secret synced")
        }
        Ok(Outcome::Retained) => {
            Finding::ready("SecretSynced", "secret retained due to DeletionPolicy=Retain")
        }
        Ok(Outcome::Deleted) => {
            Finding::ready("SecretDeleted", "secret deleted due to DeletionPolicy=Delete")
        }
        Ok(Outcome::Missing) => {
            Finding::ready("SecretMissing", "secret will not be created due to CreationPolicy=Merge")
        }
        Err(failure) => Finding::not_ready("SecretSyncedError", failure.shortened()),
    };
    new.conditions = status::conditions(&old.conditions, vec![finding], generation, now);
    if let Ok(outcome) = outcome
        && *outcome != Outcome::NotDue
    {
        new.synced_resource_version.clone_from(&external.version);
        if *outcome == Outcome::Written || new != *old {
            new.refresh_time = Some(Time(now));
        }
    }
    new
}

#[cfg(test)]
mod tests {
    use serde_json::value::to_raw_value;

    use super::*;

    fn after(
        old: &ExternalSecretStatus,
        generation: i64,
        outcome: &Result<Outcome, Failure>,
    ) -> ExternalSecretStatus {
        let object = json!({ "metadata": { "generation": generation }, "spec": {}, "status": old });
        let external = ExternalRecord::parse(&to_raw_value(&object).unwrap()).unwrap();
        next_status(&external, old, outcome, Timestamp::from_second(generation).unwrap())
    }

    #[test]
    fn a_sync_that_is_not_due_tells_of_a_held_edit_and_ends_a_refusal() {
        let synced = after(&ExternalSecretStatus::default(), 1, &Ok(Outcome::Written));
        assert_eq!(after(&synced, 1, &Ok(Outcome::NotDue)), synced);
        let refused = after(&synced, 1, &Err(Failure::invalid("not granted")));
        assert_eq!(after(&refused, 1, &Ok(Outcome::NotDue)), synced);

        let edited = after(&synced, 2, &Ok(Outcome::NotDue));
        assert_eq!(edited.conditions[0].message, HELD_BACK);
        assert_eq!(edited.synced_resource_version, synced.synced_resource_version);
        assert_eq!(edited.refresh_time, synced.refresh_time);
    }
}
