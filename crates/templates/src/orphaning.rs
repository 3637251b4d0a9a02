//! Deleting a CRD deletes its objects, and would delete all that they own.
//!
//! So owners carry Kubernetes' `orphan` finalizer, which the garbage collector serves even when Stallage is
//! gone. `kubectl delete` and the deletion of a namespace ask for a cascade, which overrides it.

use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde_json::json;
use stallage_api::config::Template;
use stallage_platform::{Cluster, Controller, Error, Next, Queue, Reconciler, Term, path};

use crate::Shared;

pub(crate) const FINALIZER: &str = "orphan";

/// Gives the object at `path` the finalizer. Returns whether that took a write.
pub(crate) async fn ensure(cluster: &Cluster, path: &str, metadata: &ObjectMeta) -> Result<bool, Error> {
    let mut finalizers = metadata.finalizers.clone().unwrap_or_default();
    if metadata.deletion_timestamp.is_some() || finalizers.iter().any(|name| name == FINALIZER) {
        return Ok(false);
    }
    finalizers.push(FINALIZER.into());
    let patch =
        json!({ "metadata": { "resourceVersion": metadata.resource_version, "finalizers": finalizers } });
    cluster.merge(path, &patch).metadata_only().run().await.map(|()| true)
}

/// Looks after Templates. Instances get the finalizer before they deploy anything.
pub(crate) fn controller(shared: &Shared) -> Controller {
    let queue = Queue::default();
    let keys = queue.clone();
    shared
        .templates
        .subscribe(move |change| change.new.iter().for_each(|template| keys.add(&template.name_any())));
    Controller::new("templates", 2, queue, Arc::new(Templates(shared.clone())))
}

struct Templates(Shared);

#[async_trait]
impl Reconciler for Templates {
    fn begin(&self, _: &Term) -> Vec<String> {
        self.0.templates.keys()
    }

    async fn reconcile(&self, name: &str) -> Result<Next, Error> {
        if let Some(template) = self.0.templates.get(name) {
            ensure(&self.0.platform.cluster, &path::of::<Template>(name), &template.metadata).await?;
        }
        Ok(Next::OnChange)
    }
}
