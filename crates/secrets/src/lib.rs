//! ExternalSecrets: Secrets fetched from outside stores, each Account within its own keys.
//!
//! Internal to Stallage: nothing here is a stable interface.
//!
//! Every replica judges requests. In the builtin mode the leader also syncs, and judges again as it does.
//!
//! | Job                               | Decides                           | Does the I/O           |
//! |-----------------------------------|-----------------------------------|------------------------|
//! | Keep an Account to its grants     | `fence`, `keyspace`               | `reviewer`, `fetch`    |
//! | Read a store                      |                                   | `provider`, `sessions` |
//! | Turn values into a Secret         | `values`, `template`, `content`   | `fetch`                |
//! | Write it, and notice drift        | `claim`                           | `writer`               |
//! | Choose when, and tell users       | `triggers`, `schedule`, `lanes`   | `syncer`, `validator`  |

mod claim;
mod content;
mod failure;
mod fence;
mod fetch;
mod install;
mod keyspace;
mod lanes;
mod overreach;
mod provider;
mod records;
mod reviewer;
mod schedule;
mod sessions;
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
pub use crate::overreach::overreach;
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
    let shared = match mode {
        Mode::Off => return Capability::default(),
        Mode::External => None,
        Mode::Auto | Mode::Builtin => Some(Arc::new(Shared {
            platform: platform.clone(),
            records: Records::start(&platform.cluster).await,
            sessions: Sessions::new(platform.cluster.clone(), api_server.into()),
            lanes: Lanes::default(),
        })),
    };
    let controllers =
        shared.iter().flat_map(|shared| [validator::controller(shared), syncer::controller(shared)]);
    let controllers = controllers.collect();
    let reviewer = SecretsReviewer { platform: platform.clone(), builtin: shared };
    Capability { reviewers: vec![(VALIDATE, Arc::new(reviewer))], controllers, ..Capability::default() }
}
