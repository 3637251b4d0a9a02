//! Values written in the store itself.

use async_trait::async_trait;
use serde_json::Value;
use stallage_api::secrets::Fake;

use super::{Calls, Search, Session};
use crate::failure::Failure;
use crate::values::Payload;

#[async_trait]
impl Session for Fake {
    async fn get(&self, _: &Calls, key: &str, version: &str) -> Result<Payload, Failure> {
        let found = self.data.iter().find(|entry| entry.key == key && entry.version == version);
        found.map(|entry| Payload::Bytes(entry.value.clone().into())).ok_or_else(Failure::not_found)
    }

    async fn list(&self, _: &Calls, search: &Search<'_>) -> Result<Vec<String>, Failure> {
        let keys = self.data.iter().map(|entry| entry.key.clone());
        Ok(keys.filter(|key| (search.accepts)(key) && search.is_tagged(&Value::Null)).collect())
    }
}
