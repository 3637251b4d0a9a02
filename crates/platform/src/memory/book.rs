//! The sums behind the limit on an Account's memory, and the two verdicts that follow from them.

use std::collections::{BTreeMap, HashMap};

/// A resource that takes less than this is never refused, so that a flood of one leaves an Account the others.
const FREE_BYTES: usize = 512 << 10;
const DEFAULT_LIMIT: usize = 32 << 20;

/// An Account is at its limit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "account {account} has reached its limit on memory: its objects may take {} MiB in each replica of Stallage, and \
     most of that is {largest}. Delete some, or ask an administrator to raise --account-memory",
    limit >> 20
)]
pub struct Exceeded {
    pub account: String,
    limit: usize,
    largest: String,
}

#[derive(Debug)]
pub(super) struct Book {
    pub(super) limit: usize,
    accounts: HashMap<Box<str>, Box<str>>,
    meters: BTreeMap<u64, Tally>,
    opened: u64,
}

#[derive(Debug, Default)]
struct Tally {
    resource: String,
    by_namespace: Sums,
    by_account: Sums,
}

#[derive(Debug, Default)]
struct Sums(HashMap<Box<str>, usize>);

impl Sums {
    fn of(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or(0)
    }

    fn change(&mut self, name: &str, old: usize, new: usize) {
        match (self.of(name) + new).saturating_sub(old) {
            0 => self.0.remove(name),
            sum => self.0.insert(name.into(), sum),
        };
    }
}

impl Default for Book {
    fn default() -> Self {
        Self { limit: DEFAULT_LIMIT, accounts: HashMap::new(), meters: BTreeMap::new(), opened: 0 }
    }
}

impl Book {
    pub(super) fn open(&mut self, resource: &str) -> u64 {
        self.opened += 1;
        self.meters.insert(self.opened, Tally { resource: resource.into(), ..Tally::default() });
        self.opened
    }

    pub(super) fn close(&mut self, meter: u64) {
        self.meters.remove(&meter);
    }

    /// Moves what is kept for `namespace` to `account`.
    pub(super) fn assign(&mut self, namespace: &str, account: Option<&str>) {
        let former = match account {
            Some(account) => self.accounts.insert(namespace.into(), account.into()),
            None => self.accounts.remove(namespace),
        };
        for tally in self.meters.values_mut().filter(|_| former.as_deref() != account) {
            let bytes = tally.by_namespace.of(namespace);
            former.iter().for_each(|former| tally.by_account.change(former, bytes, 0));
            account.iter().for_each(|account| tally.by_account.change(account, 0, bytes));
        }
    }

    pub(super) fn change(&mut self, meter: u64, namespace: &str, old: usize, new: usize) {
        let Some(tally) = self.meters.get_mut(&meter) else { return };
        tally.by_namespace.change(namespace, old, new);
        self.accounts.get(namespace).iter().for_each(|account| tally.by_account.change(account, old, new));
    }

    pub(super) fn admit(&self, account: &str, resource: &str) -> Result<(), Exceeded> {
        self.judge(account, resource, 0, self.limit)
    }

    pub(super) fn has_room(&self, meter: u64, namespace: &str, bytes: usize) -> Result<(), Exceeded> {
        let Some((account, tally)) = self.accounts.get(namespace).zip(self.meters.get(&meter)) else {
            return Ok(());
        };
        self.judge(account, &tally.resource, bytes, self.limit + self.limit / 4)
    }

    fn judge(&self, account: &str, resource: &str, more: usize, ceiling: usize) -> Result<(), Exceeded> {
        if self.meters.values().map(|tally| tally.by_account.of(account)).sum::<usize>() + more < ceiling {
            return Ok(());
        }
        let mut usage = self.usage(account);
        let own = usage.entry(resource).or_default();
        *own += more;
        if *own < FREE_BYTES {
            return Ok(());
        }
        let largest = usage.into_iter().max_by_key(|(_, bytes)| *bytes).map_or(resource, |(name, _)| name);
        Err(Exceeded { account: account.into(), limit: self.limit, largest: largest.into() })
    }

    /// The bytes that are kept for `account`, by resource.
    pub(super) fn usage(&self, account: &str) -> BTreeMap<&str, usize> {
        let mut usage = BTreeMap::new();
        for tally in self.meters.values() {
            *usage.entry(tally.resource.as_str()).or_default() += tally.by_account.of(account);
        }
        usage
    }
}
