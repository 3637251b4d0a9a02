//! What an instance rendered, kept for repairing drift where rendering again could give something else: the
//! Template has moved on, or its chart makes up a password each time.
//!
//! It may hold Secrets, so it is one, in Stallage's own namespace.

use std::io::{self, Read, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use k8s_openapi::api::core::v1::Secret;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use stallage_api::keys;
use stallage_platform::install::{MANAGED_BY, digest};
use stallage_platform::{Error, NamespaceRecord, Platform, path};
use stallage_serving::Refusal;

use crate::render::Rendering;
use crate::yaml;

const KEY: &str = "snapshot.json.gz";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Snapshot {
    /// The instance's UID and generation.
    pub(crate) instance: (Option<String>, Option<i64>),
    /// A digest of all that it was rendered from.
    pub(crate) inputs: String,
    pub(crate) template_version: String,
    pub(crate) rendering: Rendering,
}

/// Where the snapshot of one instance is kept.
pub(crate) struct Shelf<'a> {
    pub(crate) platform: &'a Platform,
    pub(crate) namespace: &'a NamespaceRecord,
    /// The instance's key.
    pub(crate) key: &'a str,
}

impl Shelf<'_> {
    fn name(&self) -> String {
        format!("instance-{}", digest(&json!([self.namespace.uid, self.key])))
    }

    fn path(&self) -> String {
        path::item(&path::within::<Secret>(&self.platform.installation.namespace), &self.name())
    }

    /// One that cannot be read is as good as none.
    pub(crate) async fn load(&self) -> Result<Option<Snapshot>, Error> {
        let secret: Option<Value> = self.platform.cluster.get(&self.path()).optional().await?;
        Ok(secret.and_then(|secret| serde_json::from_str(&unpack(secret["data"][KEY].as_str()?).ok()?).ok()))
    }

    pub(crate) async fn save(&self, snapshot: &Snapshot) -> Result<(), Error> {
        let packed = pack(&serde_json::to_vec(snapshot)?).map_err(Refusal::internal)?;
        let NamespaceRecord { name, uid, .. } = self.namespace;
        let secret = json!({
            "apiVersion": "v1", "kind": "Secret", "type": "stallage.dev/snapshot",
            "metadata": {
                "name": self.name(),
                "labels": { MANAGED_BY.0: MANAGED_BY.1 },
                "annotations": { keys::INSTANCE: self.key },
                // An instance cannot own what is in another namespace.
                "ownerReferences": [{ "apiVersion": "v1", "kind": "Namespace", "name": name, "uid": uid }],
            },
            "data": { KEY: packed },
        });
        self.platform.cluster.apply(&self.path(), &secret).metadata_only().run().await
    }

    pub(crate) async fn clear(&self) -> Result<(), Error> {
        self.platform.cluster.delete(&self.path(), &json!({})).optional::<Value>().await.map(drop)
    }
}

fn pack(bytes: &[u8]) -> io::Result<String> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes)?;
    Ok(BASE64_STANDARD.encode(encoder.finish()?))
}

/// Reads base64 of gzip, which is also how kiosk packs its manifests.
pub(crate) fn unpack(packed: &str) -> io::Result<String> {
    let limit = 2 * yaml::MOST_BYTES;
    let (bytes, mut text) = (BASE64_STANDARD.decode(packed).map_err(io::Error::other)?, String::new());
    if GzDecoder::new(&bytes[..]).take(limit as u64).read_to_string(&mut text)? == limit {
        return Err(io::Error::other("it is too large"));
    }
    Ok(text)
}
