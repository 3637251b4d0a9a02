//! Values written in the store itself.

use async_trait::async_trait;
use serde_json::Value;
use stallage_api::secrets::Fake;

use super::{Calls, Search, Session};
use crate::failure::Failure;
use crate::values::{FIELD_BYTES, Payload};

#[async_trait]
impl Session for Fake {
    async fn get(&self, calls: &Calls, key: &str, version: &str) -> Result<Payload, Failure> {
        let found = self.data.iter().find(|entry| entry.key == key && entry.version == version);
        let value = &found.ok_or_else(Failure::not_found)?.value;
        calls.limits.make_room(value.len()).await;
        Ok(Payload::Bytes(value.clone().into()))
    }

    async fn list(&self, calls: &Calls, search: &Search<'_>) -> Result<Vec<String>, Failure> {
        let keys = self.data.iter().map(|entry| &entry.key).filter(|_| search.is_tagged(&Value::Null));
        calls.limits.make_room(keys.clone().map(|key| FIELD_BYTES + key.len()).sum()).await;
        search.select(keys.cloned().collect()).await
    }
}
