//! Finding where a resource is served.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList};
use stallage_api::config::GroupResource;
use stallage_platform::{Cluster, Error, path};

pub(crate) enum Location {
    /// The path of its objects in all namespaces.
    Collection(String),
    NotInstalled,
    Uncountable,
}

pub(crate) async fn locate(cluster: &Cluster, resource: &GroupResource) -> Result<Location, Error> {
    for version in versions(cluster, &resource.group).await? {
        let served: Option<APIResourceList> =
            cluster.get(&path::group_version(&resource.group, &version)).optional().await?;
        if let Some(kind) =
            served.iter().flat_map(|list| &list.resources).find(|kind| kind.name == resource.resource)
        {
            return Ok(if kind.namespaced && kind.verbs.iter().any(|verb| verb == "watch") {
                Location::Collection(path::collection(resource, &version, ""))
            } else {
                Location::Uncountable
            });
        }
    }
    Ok(Location::NotInstalled)
}

/// The preferred version comes first.
async fn versions(cluster: &Cluster, group: &str) -> Result<Vec<String>, Error> {
    if group.is_empty() {
        return Ok(vec!["v1".into()]);
    }
    let group: Option<APIGroup> = cluster.get(&path::item("/apis", group)).optional().await?;
    Ok(group.into_iter().flat_map(|group| group.versions).map(|served| served.version).collect())
}
