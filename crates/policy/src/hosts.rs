//! Which namespaces serve which hostnames. Nothing is watched until a policy asks for hosts to be exclusive.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::RwLock;
use serde_json::Value;
use stallage_api::config::GroupResource;
use stallage_platform::watch::{Event, Source, follow};
use stallage_platform::{Cache, Cluster, Error, NamespaceRecord, path};
use tokio::sync::watch;

use crate::control::served_version;
use crate::decide::{HOST_RESOURCES, hostnames};

/// How often to look for a resource whose CRD is not installed.
const REDISCOVERY: Duration = Duration::from_secs(5);
const LIST_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Hosts {
    cluster: Cluster,
    started: Once,
    index: RwLock<Index>,
    /// The resources that have been listed, or found not to exist.
    known: watch::Sender<BTreeSet<&'static str>>,
}

/// A resource, a namespace and a name.
type Server = (&'static str, String, String);

#[derive(Default)]
struct Index {
    /// Hosts are written backwards, as `com.example.*`, so that a wildcard covers a range.
    servers: BTreeSet<(String, Server)>,
    hosts: HashMap<Server, Vec<String>>,
}

impl Hosts {
    pub(crate) fn new(cluster: Cluster) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            started: Once::new(),
            index: RwLock::default(),
            known: watch::Sender::default(),
        })
    }

    /// Starts the watches, unless they run already.
    pub(crate) fn follow(self: &Arc<Self>) {
        self.started.call_once(|| {
            for resource in HOST_RESOURCES {
                tokio::spawn(self.clone().track(resource));
            }
        });
    }

    /// Waits, briefly, until every resource has been listed.
    pub(crate) async fn listed(&self) -> Result<(), Error> {
        let mut known = self.known.subscribe();
        let all = known.wait_for(|known| known.len() == HOST_RESOURCES.len());
        let outcome = tokio::time::timeout(LIST_PATIENCE, all).await.map(drop);
        outcome.map_err(|_| Error::Unreachable("Ingresses and routes have not been listed yet".into()))
    }

    /// Those of `hosts` that overlap with a host of another Account than `account`.
    pub(crate) fn taken(
        &self,
        hosts: &[(String, &str)],
        account: &str,
        namespaces: &Cache<NamespaceRecord>,
    ) -> BTreeSet<String> {
        let is_foreign = |namespace: &str| {
            namespaces
                .get(namespace)
                .is_some_and(|record| record.account.as_ref().is_some_and(|owner| owner != account))
        };
        let (index, distinct) =
            (self.index.read(), hosts.iter().map(|(_, host)| *host).collect::<BTreeSet<_>>());
        distinct
            .into_iter()
            .filter(|host| index.overlapping(host).any(is_foreign))
            .map(str::to_owned)
            .collect()
    }

    async fn track(self: Arc<Self>, resource: &'static str) {
        let group_resource = GroupResource::from(resource);
        loop {
            match served_version(&self.cluster, &group_resource).await {
                Ok(Some(version)) => {
                    let source = Source::new(path::collection(&group_resource, &version, ""));
                    let mut unlisted = HashSet::new();
                    follow(&self.cluster, &source, &mut |event| self.absorb(resource, event, &mut unlisted))
                        .await;
                }
                Ok(None) => {
                    let mut unlisted = HashSet::new();
                    for event in [Event::Listing, Event::Listed(0)] {
                        self.absorb(resource, event, &mut unlisted);
                    }
                }
                Err(error) => {
                    tracing::warn!(resource, %error, "cannot find out whether a resource is served");
                }
            }
            tokio::time::sleep(REDISCOVERY).await;
        }
    }

    fn absorb(&self, resource: &'static str, event: Event<'_>, unlisted: &mut HashSet<Server>) {
        match event {
            Event::Listing => {
                *unlisted =
                    self.index.read().hosts.keys().filter(|server| server.0 == resource).cloned().collect();
            }
            Event::Put(identity, object) => {
                let server = (resource, identity.namespace, identity.name);
                let object: Value = serde_json::from_str(object.get()).unwrap_or_default();
                unlisted.remove(&server);
                self.index
                    .write()
                    .set(server, hostnames(resource, &object).into_iter().map(|(_, host)| host));
            }
            Event::Deleted(identity) => {
                self.index.write().set((resource, identity.namespace, identity.name), []);
            }
            Event::Listed(_) => {
                unlisted.drain().for_each(|server| self.index.write().set(server, []));
                self.known.send_if_modified(|known| known.insert(resource));
            }
            Event::Bookmark(_) => {}
        }
    }
}

impl Index {
    fn set<'a>(&mut self, server: Server, hosts: impl IntoIterator<Item = &'a str>) {
        for host in self.hosts.remove(&server).unwrap_or_default() {
            self.servers.remove(&(host, server.clone()));
        }
        // A rule without a host gets only what nobody serves, so it takes nothing.
        let hosts: Vec<String> = hosts.into_iter().filter(|host| *host != "*").map(backwards).collect();
        self.servers.extend(hosts.iter().map(|host| (host.clone(), server.clone())));
        if !hosts.is_empty() {
            self.hosts.insert(server, hosts);
        }
    }

    /// The namespaces that serve `host`, a wildcard above it or, if it is a wildcard, a host below it.
    fn overlapping(&self, host: &str) -> impl Iterator<Item = &str> {
        // No longer name is valid, and each label costs a lookup.
        let host = if host.len() > 253 { String::new() } else { backwards(host) };
        let above = host.match_indices('.').map(|(at, _)| (format!("{}.*", &host[..at]), false));
        let own =
            host.strip_suffix(".*").map_or((host.clone(), false), |parent| (format!("{parent}."), true));
        let searches: Vec<(String, bool)> = above.chain([own]).collect();
        searches.into_iter().flat_map(|(key, is_prefix)| {
            let from = self.servers.range((key.clone(), Server::default())..);
            let found = from
                .take_while(move |(host, _)| if is_prefix { host.starts_with(&key) } else { *host == key });
            found.map(|(_, (_, namespace, _))| namespace.as_str())
        })
    }
}

fn backwards(host: &str) -> String {
    host.rsplit('.').collect::<Vec<_>>().join(".").to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_overlap_with_what_is_below_them() {
        let mut index = Index::default();
        for (namespace, host) in
            [("exact", "a.one.test"), ("wild", "*.two.test"), ("any", "*"), ("gone", "b.one.test")]
        {
            index.set(("ingresses", namespace.into(), "web".into()), [host]);
        }
        index.set(("ingresses", "gone".into(), "web".into()), []);
        for (host, expected) in [
            ("a.one.test", vec!["exact"]),
            ("b.one.test", vec![]),
            ("aa.one.test", vec![]),
            ("*.one.test", vec!["exact"]),
            ("x.y.two.test", vec!["wild"]),
            ("two.test", vec![]),
            ("*.test", vec!["exact", "wild"]),
            ("*", vec![]),
        ] {
            assert_eq!(index.overlapping(host).collect::<Vec<_>>(), expected, "{host}");
        }
    }
}
