//! Furnishing a new Space, spreading a Template's edit, repairing drift, and doing nothing.

use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use stallage_testkit::objects::{NAMESPACES, SPACES, named, space};
use stallage_testkit::{Client, Rig, eventually};

use super::Bench;
use super::measure::{Samples, Target, interleave, print_ratio, print_row, resident_mib, timed};

const CONFIG: &str = "/apis/config.kiosk.sh/v1alpha1";
const SPACE_COUNT: usize = 500;
const EDITS: usize = 3;
/// As many as Stallage makes at once for one Account.
const DIRECT_WRITERS: usize = 16;

pub(super) async fn run(bench: &Bench) {
    let rig = bench.rig("templates");
    rig.leader().await;
    let admin = rig.admin().await;
    let template = json!({
        "apiVersion": "config.kiosk.sh/v1alpha1", "kind": "Template", "metadata": { "name": "base" },
        "resources": { "manifests": manifests("templated", 0) },
    });
    admin.post(&format!("{CONFIG}/templates"), &template).await.ok();

    let mut created = 0;
    for (measure, account, sync) in [
        ("Space create with a mandatory template of two objects, against a bare namespace", "pinned", false),
        ("The same with sync", "synced", true),
    ] {
        let rules = json!({ "templateInstances": [{ "spec": { "template": "base", "sync": sync } }] });
        let member = rig.tenant(account, &rules, &[]).await;
        let samples = interleave(
            40,
            async |round| drop(member.post(SPACES, &space(&format!("{account}-{round}"))).await.ok()),
            async |round| drop(admin.post(NAMESPACES, &named(&format!("bare-{account}-{round}"))).await.ok()),
        );
        print_ratio(measure, &samples.await, Target::AtMost(15.0));
        created = member.get(SPACES).await.names().len();
    }
    let member = admin.as_user("synced");
    let create = async |index| drop(member.post(SPACES, &space(&format!("synced-{index}"))).await.ok());
    stream::iter(created..SPACE_COUNT).for_each_concurrent(DIRECT_WRITERS, &create).await;
    edit(&admin).await;
    repair(&admin).await;
    rest(&rig, &admin).await;
}

fn manifests(name: &str, version: usize) -> [Value; 2] {
    let (metadata, memory) = (json!({ "name": name }), format!("{}Mi", 100 + version));
    [
        json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { "version": version.to_string() } }),
        json!({
            "apiVersion": "v1", "kind": "LimitRange", "metadata": metadata,
            "spec": { "limits": [{ "type": "Container", "default": { "memory": memory } }] },
        }),
    ]
}

/// The baseline applies the objects only. Stallage's statuses follow the objects, and are not timed.
async fn edit(admin: &Client) {
    let write_directly = async |version| {
        let each = stream::iter(0..SPACE_COUNT).for_each_concurrent(DIRECT_WRITERS, async |index| {
            for (resource, manifest) in
                ["configmaps", "limitranges"].into_iter().zip(manifests("direct", version))
            {
                let path = format!("{NAMESPACES}/synced-{index}/{resource}/direct?fieldManager=bench");
                admin.patch("apply-patch+yaml", &path, &manifest).await.ok();
            }
        });
        each.await;
    };
    // Both sides are watched, so that both bear the cost of it.
    let time_to_reach_all = async |name: &str, work: &mut (dyn Future<Output = ()> + Unpin)| {
        let selected = format!("/api/v1/limitranges?fieldSelector=metadata.name={name}");
        let now = admin.get(&format!("{selected}&limit=1")).await.ok()["metadata"]["resourceVersion"].take();
        let mut watch =
            admin.watch(&format!("{selected}&watch=true&resourceVersion={}", now.as_str().unwrap())).await;
        let reached = async {
            for _ in 0..SPACE_COUNT {
                watch.next().await.unwrap();
            }
        };
        timed(async { tokio::join!(work, reached) }).await
    };
    write_directly(0).await;
    let (mut templated, mut direct) = (Vec::new(), Vec::new());
    for version in 1..=EDITS {
        let (path, patch) = (
            format!("{CONFIG}/templates/base"),
            json!({ "resources": { "manifests": manifests("templated", version) } }),
        );
        let edit = async { drop(admin.merge(&path, &patch).await.ok()) };
        templated.push(time_to_reach_all("templated", &mut Box::pin(edit)).await);
        let edited = admin.get(&path).await.ok()["metadata"]["resourceVersion"].take();
        for index in 0..SPACE_COUNT {
            let instance = format!("{CONFIG}/namespaces/synced-{index}/templateinstances/base-mandatory");
            admin
                .wait_for(&instance, |instance| instance["status"]["templateResourceVersion"] == edited)
                .await;
        }
        direct.push(time_to_reach_all("direct", &mut Box::pin(write_directly(version))).await);
    }
    let samples = (templated.into_iter().collect(), direct.into_iter().collect());
    print_ratio(
        "A Template edit reaches 500 Spaces, against applying the objects directly",
        &samples,
        Target::AtMost(1.5),
    );
}

async fn repair(admin: &Client) {
    let mut durations = Vec::new();
    for index in 0..10 {
        let path = format!("{NAMESPACES}/pinned-{index}/configmaps/templated");
        admin.delete(&path).await.ok();
        durations.push(timed(admin.wait_for_code(&path, 200)).await);
    }
    let slowest = durations.iter().max().unwrap().as_secs_f64();
    let median = format!("{:.2?}", durations.into_iter().collect::<Samples>().median());
    print_row("A deleted object is back, slowest of 10", [&median, ""], slowest, " s", Target::AtMost(2.0));
}

async fn rest(rig: &Rig, admin: &Client) {
    let instances = admin.get(&format!("{CONFIG}/templateinstances")).await.names().len();
    let before = writes(admin).await;
    rig.replica(0).process.terminate(Duration::from_secs(10));
    rig.restart(0);
    let passes = r#"stallage_reconciliations_total{controller="template-instances"}"#;
    let backlog = "stallage_controller_backlog";
    eventually("a first pass has been made", async || {
        rig.metric(0, passes) > 0.0 && rig.metric(0, backlog) < 1.0
    })
    .await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    let resident = format!("{:.0} MiB resident", resident_mib(rig));
    let measure = format!("Writes over a restart and 5 s of rest, with {instances} instances");
    print_row(&measure, [&resident, ""], writes(admin).await - before, "", Target::AtMost(0.0));
}

/// The writes that kube-apiserver has been sent for what Stallage keeps in and about Spaces.
async fn writes(admin: &Client) -> f64 {
    let resources = ["template", "configmaps", "limitranges", "secrets", "namespaces", "rolebindings"];
    let is_write = |line: &&str| {
        line.starts_with("apiserver_request_total{")
            && line.contains(r#"dry_run="""#)
            && ["APPLY", "PATCH", "POST", "PUT", "DELETE"]
                .iter()
                .any(|verb| line.contains(&format!("verb=\"{verb}\"")))
            && resources.iter().any(|resource| line.contains(&format!(",resource=\"{resource}")))
    };
    let metrics = admin.get("/metrics").await.ok();
    let counted = metrics.as_str().unwrap().lines().filter(is_write);
    counted.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}
