//! ExternalSecrets: Secrets fetched from outside stores, each Account within its own keys.
//!
//! Internal to Stallage: nothing here is a stable interface.
//!
//! Every replica judges requests. In the builtin mode the leader also syncs, and judges again as it does.
//!
//! | Job                               | Decides                           | Does the I/O           |
//! |-----------------------------------|-----------------------------------|------------------------|
//! | Keep an Account to its grants     | `fence`, `keyspace`, `spec`       | `reviewer`, `fetch`    |
//! | Read a store                      |                                   | `provider`, `sessions` |
//! | Turn values into a Secret         | `values`, `template`, `content`   | `fetch`                |
//! | Write it, and notice drift        | `claim`, `reach`, `finalizers`    | `writer`               |
//! | Choose when                       | `triggers`, `schedule`, `lanes`   | `syncer`, `validator`  |
//! | Tell users                        |                                   | `report`, `validator`  |

pub mod offline;

mod claim;
mod content;
mod failure;
mod fence;
mod fetch;
mod finalizers;
mod install;
mod keyspace;
mod lanes;
mod provider;
mod reach;
mod records;
mod report;
mod reviewer;
mod schedule;
mod sessions;
mod spec;
mod syncer;
mod template;
mod triggers;
mod validator;
mod values;
mod writer;

use std::sync::Arc;

use stallage_platform::{Capability, Platform};
use stallage_serving::admission::VALIDATE;

pub use crate::install::{Mode, ModeError, manifests};
use crate::lanes::Lanes;
use crate::records::Records;
use crate::reviewer::SecretsReviewer;
use crate::sessions::Sessions;

/// What the flags of `serve` say.
pub struct Settings {
    /// As [`Mode::resolve`] returned it.
    pub mode: Mode,
    /// How Stallage reaches kube-apiserver. Only the address and its trust are used, never the identity.
    pub api_server: kube::Config,
}

/// What the controllers of the builtin mode share.
struct Shared {
    platform: Arc<Platform>,
    records: Records,
    sessions: Sessions,
    lanes: Lanes,
}

/// Starts this replica's part.
pub async fn start(platform: &Arc<Platform>, Settings { mode, api_server }: Settings) -> Capability {
    tracing::info!(?mode, "external secrets");
    let reviewer = |builtin| Arc::new(SecretsReviewer { platform: platform.clone(), builtin });
    let mut capability = Capability::default();
    if matches!(mode, Mode::External | Mode::Off) {
        if mode == Mode::External {
            capability.reviewers.push((VALIDATE, reviewer(None)));
        }
        capability.controllers.push(install::sweeper(&platform.cluster, mode));
        return capability;
    }
    let shared = Arc::new(Shared {
        platform: platform.clone(),
        records: Box::pin(Records::start(&platform.cluster)).await,
        sessions: Sessions::new(platform, api_server.into()),
        lanes: Lanes::default(),
    });
    capability.controllers = vec![validator::controller(&shared), syncer::controller(&shared)];
    capability.reviewers =
        vec![(VALIDATE, reviewer(Some(shared))), (finalizers::ENDPOINT, Arc::new(finalizers::Presetter))];
    capability
}
