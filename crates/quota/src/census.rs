//! The leader's knowledge of what is stored. It has no I/O and no clock.
//!
//! Totals are kept up as events arrive, so a count takes the same time whatever the size of the Account.

mod stock;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use stallage_api::{Amounts, Quantity};
use stallage_platform::Revision;
use stallage_platform::ledger::{Count, Limit, Reservation};
use stallage_platform::watch::Identity;

use self::stock::{Stock, Totals};
use crate::cost::Appraisal;
use crate::record::QuotaRecord;

/// How much is known of one resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Coverage {
    #[default]
    Listing,
    /// Every object, as of this revision.
    UpTo(Revision),
    /// The cluster has no such kind, so none is used.
    NotInstalled,
    /// The kind is not namespaced, or cannot be watched.
    Uncountable,
}

/// News of one resource.
pub(crate) enum Sighting {
    /// What was known is void.
    Reset(Coverage),
    Stored(Identity, Appraisal),
    Deleted(Identity),
    /// A list is complete, or nothing else has happened, up to here.
    Reached(Revision),
}

/// Account names by namespace.
type Owners = HashMap<String, String>;

/// It covers all namespaces, so one that is adopted is counted at once.
#[derive(Default)]
pub(crate) struct Census {
    owners: Owners,
    stocks: HashMap<String, Stock>,
}

impl Census {
    pub(crate) fn assign(&mut self, namespace: &str, account: Option<&str>) {
        let former = match account {
            Some(account) => self.owners.insert(namespace.to_owned(), account.to_owned()),
            None => self.owners.remove(namespace),
        };
        self.stocks.values_mut().for_each(|stock| stock.transfer(namespace, former.as_deref(), account));
    }

    /// Returns the Account whose object was sighted.
    pub(crate) fn observe(&mut self, resource: &str, sighting: Sighting, now: Timestamp) -> Option<&str> {
        let stock = self.stocks.entry(resource.to_owned()).or_default();
        let owner = |identity: &Identity| self.owners.get(&identity.namespace).map(String::as_str);
        match sighting {
            Sighting::Reset(coverage) => {
                *stock = Stock::default();
                stock.coverage = coverage;
                None
            }
            Sighting::Reached(revision) => {
                stock.coverage = Coverage::UpTo(revision);
                None
            }
            Sighting::Stored(identity, appraisal) => {
                let owner = owner(&identity);
                stock.store(identity, appraisal, owner);
                owner
            }
            Sighting::Deleted(identity) => {
                let owner = owner(&identity);
                stock.delete(identity, owner, now);
                owner
            }
        }
    }

    /// Lets time pass. Returns the Accounts whose usage that changes.
    pub(crate) fn sweep(&mut self, resource: &str, now: Timestamp) -> Vec<String> {
        self.stocks.get_mut(resource).map(|stock| stock.sweep(&self.owners, now)).unwrap_or_default()
    }

    pub(crate) fn forget(&mut self, resource: &str) {
        self.stocks.remove(resource);
    }

    pub(crate) fn coverage(&self, resource: &str) -> Coverage {
        self.stocks.get(resource).map(|stock| stock.coverage).unwrap_or_default()
    }

    /// Adds `quotas`, all of one Account, to `count`.
    pub(crate) fn count(&self, quotas: &[Arc<QuotaRecord>], reservations: &[Reservation], count: &mut Count) {
        let Some(QuotaRecord { account, .. }) = quotas.first().map(Arc::as_ref) else { return };
        for quota in quotas {
            let used = self.usage(quota, |stock| stock.of_account(account));
            count.limits.insert(quota.limit_name.clone(), Limit { used, ..quota.limit.clone() });
            for resource in quota.sources.keys() {
                let read = match self.coverage(resource) {
                    Coverage::UpTo(revision) => Some(revision),
                    _ => None,
                };
                count.progress.entry(resource.clone()).or_insert(read);
            }
        }
        for reservation in reservations {
            let (resource, namespace) = (&reservation.subject.resource, &reservation.subject.namespace);
            let counted = self.owners.get(namespace) == Some(account);
            let Some(stock) = self.stocks.get(resource) else { continue };
            if let Some(revision) = stock.outcome(reservation, counted) {
                count.seen.insert(reservation.ticket, vec![(resource.clone(), revision)]);
            } else if let Some(cost) = stock.namesake(&reservation.subject).filter(|_| counted) {
                let charges = quotas.iter().filter_map(|quota| quota.charge_for(resource, cost));
                count.namesakes.insert(reservation.ticket, charges.collect());
            }
        }
    }

    pub(crate) fn usage_in(&self, namespace: &str, quota: &QuotaRecord) -> Amounts {
        self.usage(quota, |stock| stock.of_namespace(namespace))
    }

    /// Lacks the resources that are still being listed.
    fn usage(&self, quota: &QuotaRecord, part: impl Fn(&Stock) -> Option<&Totals>) -> Amounts {
        let mut used = Amounts::new();
        for (resource, names) in &quota.sources {
            if let Some(stock) = self.stocks.get(resource).filter(|stock| stock.coverage != Coverage::Listing)
            {
                let sum = |name| part(stock).map(|totals| totals.sum(name, &quota.limit.scopes));
                // A figure beyond the maximum could not be read back from the ledger.
                used.extend(
                    names.iter().map(|name| (name.clone(), sum(name).unwrap_or_default().min(Quantity::MAX))),
                );
            }
        }
        used
    }
}
