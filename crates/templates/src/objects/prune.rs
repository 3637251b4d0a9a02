//! Removing the objects that an instance has no more.

use kube::ResourceExt;
use serde_json::json;
use stallage_api::config::InventoryEntry;
use stallage_api::{Syntax, keys};
use stallage_platform::{Error, path};
use stallage_serving::Refusal;

use super::live::Live;
use super::wanted::CRD;
use super::{Claimant, Objects, describe};
use crate::failure::{Failure, reason};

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
        let catalog = self.discovery.about(&entry.api_version, &entry.kind).await?;
        let served = catalog.find_in_group(&entry.api_version, &entry.kind).map_err(Refusal::unavailable)?;
        let Some(served) = served.filter(|_| Syntax::PathSegment.accepts(&entry.name)) else { return Ok(()) };
        let path = path::item(&served.collection(&entry.namespace), &entry.name);
        let live = Live::read(&self.reader, &path).await?;
        let Some(live) = live.filter(|live| claimant.may_prune(live, entry)) else { return Ok(()) };

        let version = json!({ "uid": live.uid, "resourceVersion": live.revision.to_string() });
        let stays =
            live.keep || entry.kind == CRD || (removal == Removal::OfInstance && live.owners.is_empty());
        if !stays {
            let options = json!({ "preconditions": version, "propagationPolicy": "Background" });
            return self.writer.delete(&path, &options).optional::<serde::de::IgnoredAny>().await.map(drop);
        }
        // It is the tenant's from now on.
        let mut metadata = version;
        metadata["labels"] = json!({ keys::PROTECTED: null, keys::TEMPLATED: null });
        if claimant.instance.uid().is_some_and(|uid| live.owners == [uid]) {
            metadata["ownerReferences"] = json!([]);
        }
        self.writer.merge(&path, &json!({ "metadata": metadata })).metadata_only().run().await
    }
}
