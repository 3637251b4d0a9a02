//! AccountQuotas.
//!
//! Internal to Stallage: nothing here is a stable interface.

use std::sync::Arc;

use serde_json::Value;
use stallage_api::config::AccountQuota;
use stallage_api::schema;
use stallage_platform::install::Installation;
use stallage_platform::{Capability, Platform};
use stallage_serving::admission::{VALIDATE, Validator};

/// What quotas need registered in the cluster.
pub fn manifests(installation: &Installation) -> Vec<Value> {
    vec![schema::definition::<AccountQuota>(), installation.validation_of::<AccountQuota>()]
}

/// Starts this replica's part.
pub async fn start(_platform: &Arc<Platform>) -> Capability {
    Capability {
        reviewers: vec![(VALIDATE, Arc::new(Validator::<AccountQuota>::default()))],
        ..Capability::default()
    }
}
