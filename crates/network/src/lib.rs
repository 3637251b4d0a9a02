//! Network isolation.
//!
//! Internal to Stallage: nothing here is a stable interface.

use std::sync::Arc;

use serde_json::Value;
use stallage_platform::install::Installation;
use stallage_platform::{Capability, Platform};

/// What network isolation needs registered in the cluster.
pub fn manifests(_: &Installation) -> Vec<Value> {
    Vec::new()
}

/// Starts this replica's part.
pub async fn start(_: &Arc<Platform>) -> Capability {
    std::future::ready(Capability::default()).await
}
