//! Which Account has used a PersistentVolume.

use k8s_openapi::api::core::v1::PersistentVolume;
use serde_json::Value;
use serde_json::value::RawValue;
use stallage_api::keys;
use stallage_platform::{Error, Platform, path};

#[derive(Debug)]
pub(crate) struct Volume {
    pub(crate) name: String,
    pub(crate) revision: String,
    /// The Account that the volume is labelled with. The label outlives the claim and its namespace.
    pub(crate) used_by: Option<String>,
    /// The namespace of the claim that it is, or was last, bound to.
    pub(crate) claimed_in: Option<String>,
}

impl Volume {
    pub(crate) fn parse(object: &RawValue) -> serde_json::Result<Self> {
        let object: Value = serde_json::from_str(object.get())?;
        let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        Ok(Self {
            name: text(&object["metadata"]["name"]).unwrap_or_default(),
            revision: text(&object["metadata"]["resourceVersion"]).unwrap_or_default(),
            used_by: text(&object["metadata"]["labels"][keys::USED_BY]),
            claimed_in: text(&object["spec"]["claimRef"]["namespace"]),
        })
    }
}

/// The Account that has used the volume with this name, by a consistent read.
pub(crate) async fn user_of(platform: &Platform, name: &str) -> Result<Option<String>, Error> {
    let object: Option<Box<RawValue>> =
        platform.cluster.get(&path::of::<PersistentVolume>(name)).optional().await?;
    match object.as_deref().map(Volume::parse).transpose()? {
        Some(Volume { used_by: None, claimed_in: Some(namespace), .. }) => {
            platform.owner_of(&namespace).await
        }
        volume => Ok(volume.and_then(|volume| volume.used_by)),
    }
}
