//! Stores that have been signed in to, kept for a few minutes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stallage_platform::{Cache, Cluster, NamespaceRecord, Platform};

use crate::failure::Failure;
use crate::provider::kubernetes::Home;
use crate::provider::{self, Calls, Credentials, Session};
use crate::records::StoreRecord;

/// Shorter than any token that a session holds, and how long a changed credential may go unnoticed.
const LIFETIME: Duration = Duration::from_mins(5);

type Outcome = Result<Arc<dyn Session>, Failure>;

pub(crate) struct Sessions {
    cluster: Cluster,
    namespaces: Cache<NamespaceRecord>,
    home: Home,
    open: Mutex<HashMap<String, Arc<Slot>>>,
}

/// Those who come while one signs in share its outcome.
struct Slot {
    opened: Instant,
    outcome: tokio::sync::OnceCell<Outcome>,
}

impl Sessions {
    pub(crate) fn new(platform: &Platform, home: Home) -> Self {
        Self {
            cluster: platform.cluster.clone(),
            namespaces: platform.namespaces.clone(),
            home,
            open: Mutex::default(),
        }
    }

    /// The session of `store` for use from `namespace`.
    pub(crate) async fn get(&self, store: &StoreRecord, namespace: &str, calls: &Calls) -> Outcome {
        let slot = {
            let mut open = self.open.lock();
            open.retain(|_, slot| {
                slot.opened.elapsed() < LIFETIME && !matches!(slot.outcome.get(), Some(Err(_)))
            });
            let fresh = || Arc::new(Slot { opened: Instant::now(), outcome: tokio::sync::OnceCell::new() });
            open.entry(self.key(store, namespace)).or_insert_with(fresh).clone()
        };
        let own = store.metadata.namespace.as_deref();
        let credentials = Credentials {
            cluster: &self.cluster,
            namespace: own.unwrap_or(namespace),
            is_shared: own.is_none(),
        };
        let sign_in = || provider::sign_in(&store.spec.provider, &credentials, &self.home, calls);
        slot.outcome.get_or_init(sign_in).await.clone()
    }

    /// Has the next use sign in again, unless the session is new: a key that is denied must not cost a login
    /// at each attempt. Returns whether it will.
    pub(crate) fn renew(&self, store: &StoreRecord, namespace: &str) -> bool {
        let (mut open, key) = (self.open.lock(), self.key(store, namespace));
        open.get(&key).is_some_and(|slot| slot.opened.elapsed() > Duration::from_secs(1))
            && open.remove(&key).is_some()
    }

    /// A session that was opened with a namespace's credentials must not pass to the next owner of its name.
    fn key(&self, store: &StoreRecord, namespace: &str) -> String {
        let user =
            store.is_referent.then(|| (namespace, self.namespaces.get(namespace).map(|it| it.uid.clone())));
        format!("{:?} {user:?}", store.version())
    }
}
