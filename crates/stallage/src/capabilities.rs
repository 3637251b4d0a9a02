//! The one place that names every capability.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::join_all;
use serde_json::Value;
use stallage_platform::install::Installation;
use stallage_platform::{Capability, Platform};
use stallage_serving::rest::Journal;

/// What the flags of `serve` say to the capabilities.
pub(crate) struct Settings {
    pub(crate) tenancy: stallage_tenancy::Settings,
    pub(crate) templates: stallage_templates::Settings,
    pub(crate) secrets: stallage_secrets::Settings,
    /// Without them, the trail is off.
    pub(crate) audit: Option<stallage_audit::Settings>,
}

/// Everything that Stallage registers in a cluster, in order.
pub(crate) fn manifests(
    installation: &Installation,
    secrets: stallage_secrets::Mode,
    audit: bool,
) -> Vec<Value> {
    let capabilities = [
        stallage_tenancy::manifests(installation),
        stallage_quota::manifests(installation),
        stallage_policy::manifests(installation),
        stallage_network::manifests(installation),
        stallage_templates::manifests(installation),
        stallage_secrets::manifests(installation, secrets),
        stallage_webhooks::manifests(installation),
        if audit { stallage_audit::manifests(installation) } else { Vec::new() },
    ];
    installation.manifests(capabilities.into_iter().flatten().collect())
}

/// The same, for the default flags.
pub(crate) fn standard_manifests() -> Vec<Value> {
    manifests(&crate::installation::standard(), stallage_secrets::Mode::Builtin, false)
}

/// Starts each capability, and returns what they add together, and the audit trail if it is on.
pub(crate) async fn start(
    platform: &Arc<Platform>,
    settings: Settings,
) -> anyhow::Result<(Capability, Option<Arc<dyn Journal>>)> {
    // Together, because kube-apiserver can hold each consistent list for a tenth of a second.
    let capabilities = join_all([
        stallage_tenancy::start(platform, settings.tenancy).boxed(),
        stallage_quota::start(platform).boxed(),
        stallage_policy::start(platform).boxed(),
        stallage_network::start(platform).boxed(),
        stallage_templates::start(platform, settings.templates).boxed(),
        stallage_secrets::start(platform, settings.secrets).boxed(),
        stallage_webhooks::start(platform).boxed(),
    ])
    .await;
    let mut all = Capability::default();
    for Capability { views, reviewers, controllers } in capabilities {
        all.views.extend(views);
        all.reviewers.extend(reviewers);
        all.controllers.extend(controllers);
    }
    let (journal, controller) = match settings.audit {
        Some(settings) => stallage_audit::start(platform, settings)
            .await
            .map(|(journal, retention)| (Some(journal), retention))?,
        None => (None, stallage_audit::withdrawal(&platform.cluster)),
    };
    all.controllers.push(controller);
    all.reviewers = stallage_platform::memory::with_limit(platform, all.reviewers);
    Ok((all, journal))
}
