//! Removing the objects that an instance has no more.

use std::sync::Arc;

use serde_json::{Value, json};
use stallage_api::config::InventoryEntry;
use stallage_api::{Syntax, keys};
use stallage_platform::{Error, path, slim};
use stallage_serving::Refusal;

use super::live::Live;
use super::{Claimant, Objects, describe};
use crate::discovery::Served;
use crate::failure::{Failure, reason};
use crate::namespace_of;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Removal {
    FromTemplate,
    /// The instance itself goes, which objects without an owner outlive.
    OfInstance,
}

impl Objects {
    /// Returns the entries that could not be removed, and why.
    pub(crate) async fn prune(
        &self,
        claimant: &Claimant<'_>,
        entries: Vec<InventoryEntry>,
        removal: Removal,
    ) -> (Vec<InventoryEntry>, Option<Failure>) {
        let (mut remaining, mut faults) = (Vec::new(), Vec::new());
        for entry in entries.into_iter().rev() {
            if let Err(error) = self.remove(claimant, &entry, removal).await {
                faults.push(format!("failed to delete {}: {error}", describe(&entry)));
                remaining.insert(0, entry);
            }
        }
        (remaining, (!faults.is_empty()).then(|| Failure::new(reason::PRUNING, faults.join("; "))))
    }

    async fn remove(
        &self,
        claimant: &Claimant<'_>,
        entry: &InventoryEntry,
        removal: Removal,
    ) -> Result<(), Error> {
        let found = self.read_entry(entry).await?;
        let Some((served, live)) = found.filter(|(_, live)| claimant.may_prune(live, entry)) else {
            return Ok(());
        };
        let is_asked_to_stay = live.keep || (removal == Removal::OfInstance && live.owners.is_empty());
        let is_outside_binding = served.is_binding() && live.namespace != namespace_of(claimant.instance);
        if served.holds_data()
            || (is_asked_to_stay && !is_outside_binding)
            || self.owns_claims(&served, &live).await?
        {
            self.release(&served, &live).await
        } else {
            self.discard(&served, &live).await
        }
    }

    /// Whether it is a StatefulSet whose deletion would delete its claims.
    async fn owns_claims(&self, served: &Served, live: &Live) -> Result<bool, Error> {
        if (served.group(), served.kind.as_str()) != ("apps", "StatefulSet") {
            return Ok(false);
        }
        let set: Value = slim::optional(self.reader.get(&live.path(served))).await?.unwrap_or_default();
        Ok(set["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete")
    }

    /// A consistent read of the object that `entry` names.
    pub(super) async fn read_entry(
        &self,
        entry: &InventoryEntry,
    ) -> Result<Option<(Arc<Served>, Live)>, Error> {
        let catalog = self.shared.discovery.about(&entry.api_version, &entry.kind).await?;
        let served = catalog.find_in_group(&entry.api_version, &entry.kind).map_err(Refusal::unavailable)?;
        let Some(served) = served.filter(|_| Syntax::PathSegment.accepts(&entry.name)) else {
            return Ok(None);
        };
        let path = path::item(&served.collection(&entry.namespace), &entry.name);
        Ok(Live::read(&self.reader, &path).await?.map(|live| (served, live)))
    }

    /// Deletes an object, or passes it on to another instance that uses it.
    pub(super) async fn discard(&self, served: &Served, live: &Live) -> Result<(), Error> {
        let (path, mut version) = (live.path(served), live.version());
        let call = if let Some(heir) = self.heir(served, live).await? {
            version["annotations"] = json!({ keys::INSTANCE: heir });
            self.writer.merge(&path, &json!({ "metadata": version }))
        } else {
            self.writer.delete(&path, &json!({ "preconditions": version, "propagationPolicy": "Background" }))
        };
        call.optional::<serde::de::IgnoredAny>().await.map(drop)
    }

    /// Leaves an object to the tenant.
    async fn release(&self, served: &Served, live: &Live) -> Result<(), Error> {
        let mut metadata = live.version();
        metadata["labels"] = json!({ keys::PROTECTED: null, keys::TEMPLATED: null });
        if live.has_own_owner() {
            metadata["ownerReferences"] = json!(live.foreign_owners);
        }
        self.writer.merge(&live.path(served), &json!({ "metadata": metadata })).metadata_only().run().await
    }
}
