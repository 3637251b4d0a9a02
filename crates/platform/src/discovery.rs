//! Finding where a resource is served.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResource, APIResourceList};
use stallage_api::config::GroupResource;

use crate::{Cluster, Error, path};

impl Cluster {
    /// The preferred version that serves `resource`, with what discovery says of it. `None` if it is not installed.
    pub async fn discover(&self, resource: &GroupResource) -> Result<Option<(String, APIResource)>, Error> {
        for version in self.versions(&resource.group).await? {
            let served: Option<APIResourceList> =
                self.get(&path::group_version(&resource.group, &version)).optional().await?;
            if let Some(kind) =
                served.into_iter().flat_map(|list| list.resources).find(|kind| kind.name == resource.resource)
            {
                return Ok(Some((version, kind)));
            }
        }
        Ok(None)
    }

    /// The preferred version comes first.
    async fn versions(&self, group: &str) -> Result<Vec<String>, Error> {
        if group.is_empty() {
            return Ok(vec!["v1".into()]);
        }
        let group: Option<APIGroup> = self.get(&path::item("/apis", group)).optional().await?;
        Ok(group.into_iter().flat_map(|group| group.versions).map(|served| served.version).collect())
    }
}
