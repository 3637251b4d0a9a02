//! Templates and their instances.
//!
//! Internal to Stallage: nothing here is a stable interface.
//!
//! ```text
//! Account ─ mandatory ─► TemplateInstance ─ instance ─► render ─► helm ─► objects ─► status
//!                                                     or snapshot, and copies
//! ```
//!
//! Tenancy reads the status of mandatory instances, and gives access once they are deployed.

pub mod offline;

mod admission;
mod copies;
mod discovery;
mod failure;
mod helm;
mod install;
mod instance;
mod kiosk;
mod mandatory;
mod objects;
mod order;
mod render;
mod snapshot;
mod watches;
mod yaml;

use std::path::PathBuf;
use std::sync::Arc;

use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use stallage_api::config::{Template, TemplateInstance};
use stallage_platform::watch::Source;
use stallage_platform::{Cache, Capability, Platform, Queue, path};
use stallage_serving::admission::{VALIDATE, Validator};

use self::discovery::Discovery;
use self::helm::Helm;
pub use self::install::manifests;
use self::objects::Objects;

pub struct Settings {
    /// The user to impersonate for writing templated objects.
    pub identity: Option<String>,
    /// The `helm` program.
    pub helm: PathBuf,
}

/// What the parts of this capability read.
#[derive(Clone)]
struct Shared {
    platform: Arc<Platform>,
    templates: Cache<Template>,
    /// Indexed by Template.
    instances: Cache<TemplateInstance>,
    discovery: Arc<Discovery>,
}

/// Starts this replica's part.
pub async fn start(platform: &Arc<Platform>, settings: Settings) -> Capability {
    let cluster = &platform.cluster;
    let (templates, instances) = tokio::join!(
        Cache::start(cluster, Source::new(path::all::<Template>()), parse, |_| Vec::new()),
        Cache::start(
            cluster,
            Source::new(path::all::<TemplateInstance>()),
            parse,
            |instance: &TemplateInstance| { vec![instance.spec.template.clone()] }
        ),
    );
    let discovery = Arc::new(Discovery::new(cluster.clone()));
    let shared = Shared { platform: platform.clone(), templates, instances, discovery };
    let queue = Queue::default();
    let objects = Arc::new(Objects::new(&shared, settings.identity.as_deref(), queue.clone()));
    let helm = Arc::new(Helm::new(settings.helm, &shared, queue.clone()));
    platform.space_setup.add(objects.clone());
    Capability {
        reviewers: vec![
            (VALIDATE, Arc::new(Validator::<Template>::default())),
            (VALIDATE, Arc::new(Validator::<TemplateInstance>::default())),
            (VALIDATE, Arc::new(admission::References(shared.clone()))),
        ],
        controllers: vec![
            objects::upgrade::controller(objects.clone()),
            objects::survey::controller(objects.clone()),
            mandatory::controller(&shared),
            helm.clone().controller(),
            instance::controller(&shared, objects, helm, queue),
        ],
        ..Capability::default()
    }
}

fn parse<K: Resource + DeserializeOwned>(object: &RawValue) -> serde_json::Result<K> {
    let mut object: K = serde_json::from_str(object.get())?;
    object.meta_mut().managed_fields = None;
    Ok(object)
}

fn namespace_of(instance: &TemplateInstance) -> &str {
    instance.metadata.namespace.as_deref().unwrap_or_default()
}

/// The key of `instance` in the cache and the queue, which also marks its objects.
fn key_of(instance: &TemplateInstance) -> String {
    format!("{}/{}", namespace_of(instance), instance.name_any())
}

fn path_of(instance: &TemplateInstance) -> String {
    path::item(&path::within::<TemplateInstance>(namespace_of(instance)), &instance.name_any())
}
