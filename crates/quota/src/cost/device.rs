//! What a ResourceClaim costs.

use serde::Deserialize;
use stallage_api::Amounts;

use super::Cost;
use crate::amounts::raise;

/// A request for all devices is charged the most that one claim can be given.
const ALL_DEVICES: u64 = 32;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct DeviceClaim {
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    devices: Devices,
}

#[derive(Default, Deserialize)]
struct Devices {
    requests: Option<Vec<Request>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Request {
    exactly: Option<Choice>,
    first_available: Vec<Choice>,
    /// Before v1beta2, the fields of `exactly` were the request's own.
    #[serde(flatten)]
    inline: Choice,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Choice {
    device_class_name: String,
    allocation_mode: String,
    count: u64,
}

impl DeviceClaim {
    pub(super) fn charge(&self, cost: &mut Cost) {
        for request in self.spec.devices.requests.iter().flatten() {
            let mut worst = Amounts::new();
            for choice in request.first_available.iter().chain(&request.exactly).chain([&request.inline]) {
                let count = if choice.allocation_mode == "All" { ALL_DEVICES } else { choice.count };
                raise(&mut worst, &[(choice.device_class_name.clone(), count.into())].into());
            }
            for (class, count) in worst {
                cost.charge(&format!("{class}.deviceclass.resource.k8s.io/devices"), count);
            }
        }
    }
}
