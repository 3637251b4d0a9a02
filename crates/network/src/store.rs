//! What every replica keeps in memory for the decisions.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use parking_lot::Mutex;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use stallage_api::config::Isolation;
use stallage_api::keys;
use stallage_platform::install::{IsolationMode, is_managed};
use stallage_platform::json::{namespace, text};
use stallage_platform::watch::{Identity, Source};
use stallage_platform::{Cache, Change, NamespaceRecord, Platform, path};

use crate::decide::{Addresses, NAMESPACE_NAME, Node, Pod, Policy, Published, Selector, Space, own};
use crate::offline::SAMPLE_NAMESPACE;

/// The term under which the policies with [`PolicyRecord::selected_namespaces`] are indexed.
pub(crate) const SELECTS_NAMESPACES: &str = "selects namespaces";

pub(crate) struct PolicyRecord {
    pub(crate) identity: Identity,
    is_managed: bool,
    /// The label [`keys::PROTECTED`].
    pub(crate) protected: Option<String>,
    /// As text, which takes a fraction of the memory.
    pub(crate) spec: Box<RawValue>,
    /// The annotations [`keys::NARROWED`] and [`keys::AWAITED_PREFIX`].
    pub(crate) annotations: BTreeMap<String, String>,
    /// The peers whose verdict depends on other namespaces' labels.
    pub(crate) selected_namespaces: Vec<Selector>,
}

impl PolicyRecord {
    fn parse(raw: &RawValue) -> serde_json::Result<Self> {
        let (identity, object) = (Identity::of(raw)?, serde_json::from_str::<Value>(raw.get())?);
        let annotations = object["metadata"]["annotations"].as_object().into_iter().flatten();
        let annotations =
            annotations.filter(|(key, _)| *key == keys::NARROWED || key.starts_with(keys::AWAITED_PREFIX));
        let written = Policy::of(&object).as_written();
        let selectors = written.peers().map(|peer| &peer["namespaceSelector"]).filter(|it| it.is_object());
        let names_owners = |selector: &Selector| {
            selector.pinned(keys::ACCOUNT).and_then(Iterator::min).is_some_and(|owner| !owner.is_empty())
        };
        let selectors = selectors.map(Selector::parse).filter(|selector| !names_owners(selector));
        Ok(Self {
            is_managed: is_managed(&object),
            protected: object["metadata"]["labels"][keys::PROTECTED].as_str().map(str::to_owned),
            spec: to_raw_value(&object["spec"])?,
            annotations: annotations.map(|(key, value)| (key.clone(), text(value).into())).collect(),
            selected_namespaces: selectors.filter(|_| !own::is_own(&identity.name)).collect(),
            identity,
        })
    }

    fn index_terms(&self) -> Vec<String> {
        self.selected_namespaces.first().map(|_| SELECTS_NAMESPACES.into()).into_iter().collect()
    }

    pub(crate) fn is_own(&self) -> bool {
        own::is_own(&self.identity.name)
    }

    /// Whether it has the labels of Stallage's own policies.
    pub(crate) fn is_labelled(&self) -> bool {
        self.is_managed && self.protected.is_some()
    }

    /// Whether it is protected only until it has been narrowed.
    pub(crate) fn is_being_narrowed(&self) -> bool {
        !self.is_own() && self.protected.as_deref() == Some(keys::FOR_ISOLATION)
    }

    pub(crate) fn spec(&self) -> Value {
        serde_json::from_str(self.spec.get()).unwrap_or_default()
    }

    pub(crate) fn policy(&self) -> Policy {
        Policy::new(&self.spec(), self.annotations.get(keys::NARROWED).map(String::as_str))
    }

    pub(crate) fn path(&self) -> String {
        path::item(&path::within::<NetworkPolicy>(&self.identity.namespace), &self.identity.name)
    }
}

/// A Service's namespace and ports, if it publishes any.
pub(crate) type ServiceRecord = Option<(String, Published)>;

pub(crate) struct Store {
    pub(crate) platform: Arc<Platform>,
    pub(crate) policies: Cache<PolicyRecord>,
    pub(crate) services: Cache<ServiceRecord>,
    nodes: Cache<Node>,
    pods: Cache<Pod>,
    /// Derived from `nodes` and `pods` when it is first needed after a change.
    addresses: Mutex<Option<Arc<Addresses>>>,
}

impl Store {
    pub(crate) async fn start(platform: &Arc<Platform>) -> Arc<Self> {
        fn reading<T>(read: fn(&Value) -> T) -> impl Fn(&RawValue) -> serde_json::Result<T> {
            move |object| Ok(read(&serde_json::from_str(object.get())?))
        }
        let service = |service: &Value| Some((namespace(service).to_owned(), Published::by(service)?));
        let cluster = &platform.cluster;
        let [policies, services, nodes, pods] = [
            path::all::<NetworkPolicy>(),
            path::all::<core::Service>(),
            path::all::<core::Node>(),
            path::within::<core::Pod>(SAMPLE_NAMESPACE),
        ]
        .map(Source::new);
        let (policies, services, nodes, pods) = tokio::join!(
            Cache::start(cluster, policies, PolicyRecord::parse, PolicyRecord::index_terms),
            Cache::start(cluster, services, reading(service), |_| Vec::new()),
            Cache::start(cluster, nodes, reading(Node::of), |_| Vec::new()),
            Cache::start(cluster, pods, reading(Pod::of), |_| Vec::new()),
        );
        let addresses = Mutex::default();
        let store = Arc::new(Self { platform: platform.clone(), policies, services, nodes, pods, addresses });
        let outdated = store.clone();
        store.on_address_change(move || *outdated.addresses.lock() = None);
        store
    }

    /// Calls `listener` whenever [`Self::addresses`] may have changed.
    pub(crate) fn on_address_change(&self, listener: impl Fn() + Clone + Send + Sync + 'static) {
        fn on_change<T: PartialEq>(listener: impl Fn()) -> impl Fn(&Change<'_, T>) {
            move |change| {
                if change.old != change.new {
                    listener();
                }
            }
        }
        self.nodes.subscribe(on_change(listener.clone()));
        self.pods.subscribe(on_change(listener));
    }

    pub(crate) fn addresses(&self) -> Arc<Addresses> {
        let derive = || {
            let (nodes, pods) = (self.nodes.all(), self.pods.all());
            Arc::new(Addresses::of(nodes.iter().map(Arc::as_ref), pods.iter().map(Arc::as_ref)))
        };
        self.addresses.lock().get_or_insert_with(derive).clone()
    }

    pub(crate) fn enforces(&self) -> bool {
        self.platform.installation.isolation == IsolationMode::Enforce
    }

    /// `namespace`, if its network is to be isolated.
    pub(crate) fn enforced(&self, namespace: &NamespaceRecord) -> Option<Space> {
        self.space(namespace, &self.platform.isolation_of(namespace).filter(|_| self.enforces())?)
    }

    /// `namespace` under `isolation`, whether or not that is enforced.
    pub(crate) fn space(&self, namespace: &NamespaceRecord, isolation: &Isolation) -> Option<Space> {
        namespace.bound_by()?;
        let services = self.services.in_namespace(&namespace.name);
        let published = services.iter().flat_map(Arc::as_ref).map(|(_, published)| published.clone());
        let own_namespace = &self.platform.installation.namespace;
        Space::new(&namespace.labels, isolation, own_namespace, self.addresses(), published.collect())
    }

    /// Whether `selector` matches another Account's Space, or a departed one.
    pub(crate) fn selects_others(&self, space: &Space, selector: &Selector) -> bool {
        let namespaces = &self.platform.namespaces;
        let candidates = match selector.pinned(NAMESPACE_NAME) {
            Some(names) => names.filter_map(|name| namespaces.get(name)).collect(),
            None => namespaces.all(),
        };
        let mut owned = candidates.iter().filter(|namespace| namespace.bound_by().is_some());
        owned.any(|namespace| selector.matches(&namespace.labels) && space.is_other(&namespace.labels))
    }
}
