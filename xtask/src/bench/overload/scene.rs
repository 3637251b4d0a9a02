//! A cluster with a noisy team and a quiet one: Accounts under Stallage, or plain namespaces without it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::Path;

use http::Method;
use serde_json::json;
use stallage_testkit::objects::{NAMESPACES, QUOTAS, RBAC, SPACES, STORED_ACCOUNTS, binding, named, user};
use stallage_testkit::{Client, Reply, Rig, Run, Setup};

use super::loads::{Load, NOISY, Request, SPACE_COUNT, TEMPLATE};
use crate::bench::stage::{CONFIG, Stage, create_pod, roomy};

pub(super) struct Scene {
    pub(super) rig: Rig,
    has_stallage: bool,
    admin: Client,
    /// On a connection of its own.
    noisy: Client,
    quiet: Vec<String>,
    pods: Cell<usize>,
}

impl Scene {
    /// The noisy Account may use every capability. A quota and a policy bind the quiet one.
    pub(super) async fn with_stallage(program: &Path) -> Self {
        let rig = rig(program, "stallage", 1);
        let stage = Stage::on(&rig).await;
        let quiet = stage.limited_spaces("quiet", 1, &roomy()).await;
        let policy = json!({
            "apiVersion": "stallage.dev/v1alpha1", "kind": "AccountPolicy", "metadata": { "name": "images" },
            "spec": { "enforce": { "images": { "allowed": ["registry.example.com/*"] } } },
        });
        let policies = "/apis/stallage.dev/v1alpha1/accountpolicies";
        stage.admin.post(policies, &policy).await.ok();
        stage.admin.wait_until_ready(&format!("{policies}/images")).await;

        stage.tenant(NOISY, &json!({ "clusterRole": "cluster-admin" }), SPACE_COUNT).await;
        let grants = json!({ "spec": { "webhooks": { "enabled": true } } });
        stage.admin.merge(&format!("{STORED_ACCOUNTS}/{NOISY}"), &grants).await.ok();
        let quota = json!({
            "apiVersion": "config.kiosk.sh/v1alpha1", "kind": "AccountQuota", "metadata": { "name": NOISY },
            "spec": { "account": NOISY, "quota": { "hard": { "pods": "100k", "configmaps": "100k" } } },
        });
        stage.admin.post(QUOTAS, &quota).await.ok();
        stage.admin.wait_until_ready(&format!("{QUOTAS}/{NOISY}")).await;
        Self::new(rig, true, quiet).await
    }

    pub(super) async fn plain(program: &Path) -> Self {
        let rig = rig(program, "plain", 0);
        let (stage, file) = (Stage::on(&rig).await, rig.dir().join("definitions.yaml"));
        let manifests = rig.stallage().run("manifests").ok();
        let definitions =
            manifests.split("---\n").filter(|it| it.contains("\nkind: CustomResourceDefinition\n"));
        std::fs::write(&file, definitions.collect::<Vec<_>>().join("---\n")).unwrap();
        rig.kubectl().run(&format!("create -f {}", file.display())).ok();
        rig.kubectl().run("wait crd --all --for=condition=Established").ok();
        let everything = binding(NOISY, "cluster-admin", &user(NOISY));
        stage.admin.post(&format!("{RBAC}/clusterrolebindings"), &everything).await.ok();
        for index in 0..SPACE_COUNT {
            stage.admin.post(NAMESPACES, &named(&format!("{NOISY}-{index}"))).await.ok();
        }
        let quiet = stage.native_namespaces("quiet", 1).await;
        Self::new(rig, false, quiet).await
    }

    async fn new(rig: Rig, has_stallage: bool, quiet: Vec<String>) -> Self {
        let (admin, noisy) = (rig.admin().await, rig.admin().await.as_user(NOISY));
        let map = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "${NAME}" }, "data": { "a": "${A}" } });
        let template = json!({
            "apiVersion": "config.kiosk.sh/v1alpha1", "kind": "Template", "metadata": { "name": TEMPLATE },
            "parameters": [{ "name": "A" }, { "name": "NAME" }], "resources": { "manifests": [map] },
        });
        admin.post(&format!("{CONFIG}/templates"), &template).await.ok();
        Self { rig, has_stallage, admin, noisy, quiet, pods: Cell::new(0) }
    }

    /// Creates a pod of the quiet team. It panics if that is refused.
    pub(super) async fn create_pod(&self) {
        create_pod(&self.admin, &self.quiet, "pod", self.pods.replace(self.pods.get() + 1)).await;
    }

    /// Sends a request of the noisy team. Without Stallage, a Space is a namespace.
    pub(super) async fn send(&self, Request { method, mut path, mut body }: Request) -> Reply {
        if !self.has_stallage && path.starts_with(SPACES) {
            path = path.replace(SPACES, NAMESPACES);
            body = body.replacen("tenancy.kiosk.sh/v1alpha1", "v1", 1).replacen(
                r#""Space""#,
                r#""Namespace""#,
                1,
            );
        }
        let content_type =
            if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        self.noisy.send(method, &path, content_type, body.into()).await
    }

    /// Deletes what `load` has stored in the noisy team's namespaces.
    pub(super) async fn clear(&self, load: &Load) {
        let requests = (0..load.count.min(2 * SPACE_COUNT)).map(load.request);
        let creates = requests.filter(|it| it.method == Method::POST && it.path.contains("/namespaces/"));
        for collection in
            creates.map(|it| it.path).filter(|path| !path.contains('?')).collect::<BTreeSet<_>>()
        {
            let quiet = self
                .admin
                .with_header("accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
            quiet.delete(&format!("{collection}?labelSelector=load")).await.ok();
        }
    }
}

fn rig(program: &Path, name: &str, replicas: usize) -> Rig {
    let dir = crate::root().join("target/overload").join(format!("with-{name}"));
    Rig::start(Setup { program: program.into(), dir, replicas, arguments: Vec::new() })
}
