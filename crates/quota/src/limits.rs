//! The quotas that bind: those that are stored, and those that were deleted together with their Account.
//!
//! A departed Space keeps the limits that last bound it. The ledger holds them, so they outlast a restart.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use stallage_platform::{Cache, Error, Platform};

use crate::record::QuotaRecord;

/// How long a deleted quota binds in any case. Tools delete an Account and its quota in either order.
const GRACE: Duration = Duration::from_secs(2);

type Listener = Box<dyn Fn(&str) + Send + Sync>;

pub(crate) struct Limits {
    pub(crate) stored: Cache<QuotaRecord>,
    platform: Arc<Platform>,
    /// By Account, and then by the quota's name.
    binding: RwLock<HashMap<String, BTreeMap<String, Arc<QuotaRecord>>>>,
    listeners: RwLock<Vec<Listener>>,
}

impl Limits {
    pub(crate) fn start(platform: &Arc<Platform>, stored: &Cache<QuotaRecord>) -> Arc<Self> {
        let (binding, listeners) = Default::default();
        let limits =
            Arc::new(Self { stored: stored.clone(), platform: platform.clone(), binding, listeners });
        let this = limits.clone();
        stored.subscribe(move |change| {
            if !QuotaRecord::is_redefined(change) {
                return;
            }
            if let Some(quota) = change.new {
                let mut binding = this.binding.write();
                binding.entry(quota.account.clone()).or_default().insert(quota.name.clone(), quota.clone());
                drop(binding);
                this.announce(&quota.account);
            }
            change.old.into_iter().for_each(|quota| this.expire_later(&quota.account));
        });
        let this = limits.clone();
        platform.accounts.subscribe(move |change| {
            if change.alters(|account| &account.uid) {
                change.new.into_iter().for_each(|account| this.expire_later(&account.name));
            }
        });
        let this = limits.clone();
        platform.namespaces.subscribe(move |change| {
            if change.alters(|namespace| namespace.bound_by()) {
                change
                    .old
                    .and_then(|old| old.bound_by())
                    .into_iter()
                    .for_each(|name| this.expire_later(name));
            }
        });
        limits.fill();
        limits
    }

    /// Calls `listener` with each Account whose quotas change. It must not block.
    pub(crate) fn subscribe(&self, listener: impl Fn(&str) + Send + Sync + 'static) {
        self.listeners.write().push(Box::new(listener));
    }

    pub(crate) fn of(&self, account: &str) -> Vec<Arc<QuotaRecord>> {
        self.binding.read().get(account).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    pub(crate) fn all(&self) -> Vec<Arc<QuotaRecord>> {
        self.binding.read().values().flat_map(BTreeMap::values).cloned().collect()
    }

    fn fill(self: &Arc<Self>) {
        let ledgers = self.platform.ledgers.all();
        let recorded = ledgers.iter().flat_map(|(account, ledger)| {
            ledger
                .limits
                .iter()
                .filter_map(move |(name, limit)| QuotaRecord::from_ledger(account, name, limit))
        });
        let mut binding = self.binding.write();
        for quota in self.stored.all().into_iter().chain(recorded.map(Arc::new)) {
            binding.entry(quota.account.clone()).or_default().entry(quota.name.clone()).or_insert(quota);
        }
        drop(binding);
        ledgers.iter().for_each(|(account, _)| self.expire_later(account));
    }

    fn is_stored(&self, quota: &QuotaRecord) -> bool {
        self.stored.get(&quota.name).is_some_and(|stored| stored.account == quota.account)
    }

    fn expire_later(self: &Arc<Self>, account: &str) {
        if self.of(account).iter().all(|quota| self.is_stored(quota)) {
            return;
        }
        let (this, account) = (self.clone(), account.to_owned());
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(GRACE).await;
                match this.has_departed(&account).await {
                    Ok(true) => return,
                    Ok(false) => return this.expire(&account),
                    Err(error) => {
                        tracing::warn!(account, %error, "cannot tell whether a deleted quota still binds");
                    }
                }
            }
        });
    }

    /// Whether `account` has gone and left Spaces behind. The cache of Accounts may lag that of quotas.
    async fn has_departed(&self, account: &str) -> Result<bool, Error> {
        Ok(!self.platform.namespaces_bound_by(account).is_empty()
            && self.platform.read_account(account).await?.is_none_or(|account| !account.is_live()))
    }

    /// Drops the deleted quotas of `account`.
    fn expire(&self, account: &str) {
        let mut binding = self.binding.write();
        let mut quotas = binding.remove(account).unwrap_or_default();
        quotas.retain(|_, quota| self.is_stored(quota));
        binding.extend((!quotas.is_empty()).then(|| (account.to_owned(), quotas)));
        drop(binding);
        self.announce(account);
    }

    fn announce(&self, account: &str) {
        self.listeners.read().iter().for_each(|listener| listener(account));
    }
}
