//! Who is shown which Spaces and Accounts.
//!
//! - `catalog` holds each object with its viewers, and a journal of changes. It is pure.
//! - `index` answers lists and watches from a catalog.
//! - This module keeps both catalogs in step with the caches.

mod catalog;
mod index;

use std::sync::Arc;

use parking_lot::Mutex;
use stallage_platform::{AccountRecord, Cache, Change, NamespaceRecord, Permission, Platform, Revision};

pub(crate) use self::catalog::Listed;
pub(crate) use self::index::Index;
use crate::rbac::{Grants, Principals, Rbac};

pub(crate) struct Visibility {
    pub(crate) spaces: Arc<Index<NamespaceRecord>>,
    pub(crate) accounts: Arc<Index<AccountRecord>>,
}

impl Visibility {
    pub(crate) fn start(platform: &Arc<Platform>, rbac: &Rbac) -> Self {
        let positions = vec![
            platform.namespaces.positions(),
            platform.accounts.positions(),
            rbac.roles.positions(),
            rbac.cluster_roles.positions(),
            rbac.bindings.positions(),
            rbac.cluster_bindings.positions(),
        ];
        let all_accounts = Permission {
            verb: "list",
            group: "config.kiosk.sh",
            resource: "accounts",
            ..Permission::default()
        };
        let spaces = Index::new(platform, positions.clone(), Permission::on_all_namespaces("list"));
        let accounts = Index::new(platform, positions, all_accounts);
        let cataloguer = Arc::new(Mutex::new(Cataloguer {
            platform: platform.clone(),
            rbac: rbac.clone(),
            spaces: spaces.clone(),
            accounts: accounts.clone(),
            space_grants: Grants::default(),
            account_grants: Grants::default(),
        }));

        follow(&cataloguer, &platform.namespaces, |this, change| {
            this.file_spaces(change.subject().map(|namespace| namespace.name.clone()), change.revision);
        });
        follow(&cataloguer, &platform.accounts, |this, change| {
            let Some(name) = change.subject().map(|account| account.name.clone()) else { return };
            if change.alters(|account| (&account.members, account.is_live())) {
                let spaces = this.platform.namespaces.find(&name);
                this.file_spaces(
                    spaces.iter().filter(|space| space.terminating).map(|space| space.name.clone()),
                    change.revision,
                );
            }
            this.file_accounts([name], change.revision);
        });
        follow(&cataloguer, &rbac.bindings, |this, change| {
            this.file_spaces(
                change.subject().map(|binding| binding.identity.namespace.clone()),
                change.revision,
            );
        });
        follow(&cataloguer, &rbac.cluster_bindings, |this, change| this.regrant(change.revision));
        for roles in [&rbac.roles, &rbac.cluster_roles] {
            follow(&cataloguer, roles, |this, change| {
                let Some(role) =
                    change.subject().filter(|_| change.alters(|role| (&role.namespaces, &role.accounts)))
                else {
                    return;
                };
                let bindings = this.rbac.bindings.find(&role.key);
                this.file_spaces(
                    bindings.iter().map(|binding| binding.identity.namespace.clone()),
                    change.revision,
                );
                if !this.rbac.cluster_bindings.find(&role.key).is_empty() {
                    this.regrant(change.revision);
                }
            });
        }

        let mut this = cataloguer.lock();
        this.regrant(0);
        this.file_spaces(platform.namespaces.keys(), 0);
        this.file_accounts(platform.accounts.keys(), 0);
        spaces.open();
        accounts.open();
        Self { spaces, accounts }
    }
}

fn follow<T: Send + Sync + 'static>(
    cataloguer: &Arc<Mutex<Cataloguer>>,
    cache: &Cache<T>,
    react: fn(&mut Cataloguer, &Change<'_, T>),
) {
    let cataloguer = cataloguer.clone();
    cache.subscribe(move |change| react(&mut cataloguer.lock(), change));
}

/// Works from the caches' current contents, under one lock, so the order of their events does not matter.
struct Cataloguer {
    platform: Arc<Platform>,
    rbac: Rbac,
    spaces: Arc<Index<NamespaceRecord>>,
    accounts: Arc<Index<AccountRecord>>,
    space_grants: Grants,
    account_grants: Grants,
}

impl Cataloguer {
    fn file_spaces(&self, names: impl IntoIterator<Item = String>, revision: Revision) {
        self.spaces.file(names, revision, |name| {
            let namespace = self.platform.namespaces.get(name)?;
            let mut viewers = self.rbac.readers_of(&namespace);
            viewers.extend(self.space_grants.named.get(name).into_iter().flatten().cloned());
            // Bindings go early in a namespace's deletion, just when its owners need to see what holds it up.
            if let Some(account) = namespace.account.as_deref().filter(|_| namespace.terminating) {
                viewers.extend(self.members_of(account));
            }
            Some((namespace, viewers))
        });
    }

    fn file_accounts(&self, names: impl IntoIterator<Item = String>, revision: Revision) {
        self.accounts.file(names, revision, |name| {
            let mut viewers = self.members_of(name);
            viewers.extend(self.account_grants.named.get(name).into_iter().flatten().cloned());
            Some((self.platform.accounts.get(name)?, viewers))
        });
    }

    fn members_of(&self, account: &str) -> Principals {
        let account = self.platform.accounts.get(account).filter(|account| account.is_live());
        account.iter().flat_map(|account| account.members.iter().cloned()).collect()
    }

    /// Takes in a change to what ClusterRoleBindings grant.
    fn regrant(&mut self, revision: Revision) {
        let before = std::mem::replace(&mut self.space_grants, self.rbac.grants(|role| &role.namespaces));
        self.spaces.appoint(&self.space_grants.all, revision);
        self.file_spaces(before.named.into_keys().chain(self.space_grants.named.keys().cloned()), revision);

        let before = std::mem::replace(&mut self.account_grants, self.rbac.grants(|role| &role.accounts));
        self.accounts.appoint(&self.account_grants.all, revision);
        self.file_accounts(
            before.named.into_keys().chain(self.account_grants.named.keys().cloned()),
            revision,
        );
    }
}
