//! The leader's work.
//!
//! | Controller | Keeps                                                                     |
//! |------------|---------------------------------------------------------------------------|
//! | `binder`   | webhook configurations, CEL policies, and the roles that let members read |
//! | `reporter` | each policy's status, with the count that `survey` makes                  |
//! | `accounts` | `status.policies` of each Account                                         |
//! | `spaces`   | Pod Security labels                                                       |
//! | `marker`   | the label that says which Account used a volume                           |

mod accounts;
mod binder;
mod marker;
mod readers;
mod reporter;
mod spaces;
mod survey;

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList};
use stallage_api::config::GroupResource;
use stallage_platform::{Cluster, Controller, Error, Queue, path};

use self::binder::Binder;
use crate::store::Store;

pub(crate) fn controllers(store: &Arc<Store>) -> Vec<Controller> {
    let reports = Queue::default();
    let binder = Binder::new(store, reports.clone());
    vec![
        reporter::controller(store, binder.clone(), reports),
        binder.controller(),
        accounts::controller(store),
        spaces::controller(store),
        marker::controller(store),
    ]
}

/// The preferred version in which `resource` is served as a namespaced one, if it is.
pub(crate) async fn served_version(
    cluster: &Cluster,
    resource: &GroupResource,
) -> Result<Option<String>, Error> {
    let versions: Vec<String> = if resource.group.is_empty() {
        vec!["v1".into()]
    } else {
        let group: Option<APIGroup> = cluster.get(&path::item("/apis", &resource.group)).optional().await?;
        group.into_iter().flat_map(|group| group.versions).map(|served| served.version).collect()
    };
    for version in versions {
        let list: Option<APIResourceList> =
            cluster.get(&path::group_version(&resource.group, &version)).optional().await?;
        if list
            .iter()
            .flat_map(|list| &list.resources)
            .any(|kind| kind.name == resource.resource && kind.namespaced)
        {
            return Ok(Some(version));
        }
    }
    Ok(None)
}
