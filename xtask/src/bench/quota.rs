//! Creating pods under an AccountQuota, and the memory that counting takes.

use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use stallage_testkit::objects::{NAMESPACES, named, pod};
use stallage_testkit::{Client, Rig, eventually};

use super::Bench;
use super::measure::{Samples, Target, interleave, print_ratio, print_row, resident_mib, timed};

const QUOTAS: &str = "/apis/config.kiosk.sh/v1alpha1/accountquotas";
const CLIENTS: usize = 16;
const BURST: u32 = 400;

pub(super) async fn run(bench: &Bench) {
    speed(&bench.rig("quota-speed")).await;
    memory(&bench.rig("quota-memory")).await;
}

async fn speed(rig: &Rig) {
    let admin = &rig.admin().await;
    let one = limited_spaces(rig, "one", 1, &roomy()).await;
    let five = limited_spaces(rig, "five", 5, &roomy()).await;
    let native = native_namespaces(admin, 5).await;
    let samples = interleave(
        500,
        async |round| create_pod(admin, &one, "alone", round).await,
        async |round| create_pod(admin, &native[..1], "alone", round).await,
    );
    print_ratio(
        "Pod create under an AccountQuota, against a ResourceQuota",
        &samples.await,
        Target::AtMost(1.4),
    );

    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for round in 0..7 {
        for (times, namespaces) in [(&mut ours, &five), (&mut theirs, &native)] {
            times
                .push(timed(create_pods(admin, namespaces, &format!("burst-{round}"), BURST as usize)).await);
        }
    }
    let [ours, theirs] =
        [ours, theirs].map(|times| f64::from(BURST) / Samples::from_iter(times).median().as_secs_f64());
    print_row(
        "Pods a second from 16 clients over 5 Spaces, against 5 ResourceQuotas",
        [&format!("{ours:.0}"), &format!("{theirs:.0}")],
        ours / theirs,
        "×",
        Target::AtLeast(0.8),
    );

    let slowest = slowest_release(rig).await.as_secs_f64();
    print_row(
        "From deleting a pod to admitting the next, slowest of 30",
        ["", ""],
        slowest,
        " s",
        Target::AtMost(1.0),
    );

    let many = limited_spaces(rig, "many", 500, &roomy()).await;
    create_pods(admin, &many, "resident", many.len()).await;
    let samples = interleave(
        500,
        async |round| create_pod(admin, &many, "spread", round).await,
        async |round| create_pod(admin, &one, "spread", round).await,
    );
    print_ratio(
        "Pod create in an Account of 500 Spaces, against one of 1",
        &samples.await,
        Target::AtMost(1.1),
    );
}

async fn slowest_release(rig: &Rig) -> Duration {
    let (admin, spaces) = (rig.admin().await, limited_spaces(rig, "full", 1, &json!({ "pods": 1 })).await);
    let pods = format!("{NAMESPACES}/{}/pods", spaces[0]);
    admin.post(&pods, &pod("pod-0")).await.ok();
    let mut slowest = Duration::ZERO;
    for round in 1..=30 {
        admin.delete(&format!("{pods}/pod-{}", round - 1)).await.ok();
        let next = pod(&format!("pod-{round}"));
        let admitted = eventually("the share is free", async || admin.post(&pods, &next).await.is_ok());
        slowest = slowest.max(timed(admitted).await);
    }
    slowest
}

async fn memory(rig: &Rig) {
    let (admin, mut spaces) = (&rig.admin().await, Vec::new());
    for team in 0..50 {
        spaces.extend(limited_spaces(rig, &format!("team-{team}"), 20, &roomy()).await);
    }
    create_pods(admin, &spaces, "pod", 5000).await;
    admin
        .wait_for(&format!("{QUOTAS}/team-49"), |quota| quota["status"]["total"]["used"]["pods"] == "100")
        .await;
    let before = resident_mib(rig);
    print_row(
        "Resident memory with 1,000 Spaces and 5,000 pods",
        ["", ""],
        before,
        " MiB",
        Target::AtMost(40.0),
    );

    let mut secret = json!({ "stringData": { "key": "x".repeat(100_000) } });
    for space in &spaces {
        secret["metadata"] = json!({ "name": "large" });
        admin.post(&format!("{NAMESPACES}/{space}/secrets"), &secret).await.ok();
    }
    let growth = resident_mib(rig) - before;
    print_row(
        "Growth from 100 MB of Secrets that no quota counts",
        ["", ""],
        growth,
        " MiB",
        Target::AtMost(1.0),
    );
}

fn roomy() -> Value {
    json!({ "pods": "100k", "requests.cpu": "100k", "limits.memory": "100Ti" })
}

/// Creates an Account with an AccountQuota, and returns its Spaces once they take pods.
async fn limited_spaces(rig: &Rig, account: &str, count: usize, hard: &Value) -> Vec<String> {
    let spaces: Vec<String> = (0..count).map(|index| format!("{account}-{index}")).collect();
    rig.tenant(account, &json!({}), &spaces.iter().map(String::as_str).collect::<Vec<_>>()).await;
    let quota = json!({
        "apiVersion": "config.kiosk.sh/v1alpha1", "kind": "AccountQuota", "metadata": { "name": account },
        "spec": { "account": account, "quota": { "hard": hard } },
    });
    let admin = rig.admin().await;
    admin.post(QUOTAS, &quota).await.ok();
    admin.wait_until_ready(&format!("{QUOTAS}/{account}")).await;
    for space in &spaces {
        admin.wait_for_code(&format!("{NAMESPACES}/{space}/serviceaccounts/default"), 200).await;
    }
    spaces
}

/// Creates namespaces with a ResourceQuota each.
async fn native_namespaces(admin: &Client, count: usize) -> Vec<String> {
    let namespaces: Vec<String> = (0..count).map(|index| format!("native-{index}")).collect();
    for namespace in &namespaces {
        admin.post(NAMESPACES, &named(namespace)).await.ok();
        let quotas = format!("{NAMESPACES}/{namespace}/resourcequotas");
        admin
            .post(&quotas, &json!({ "metadata": { "name": "quota" }, "spec": { "hard": roomy() } }))
            .await
            .ok();
        admin.wait_for(&format!("{quotas}/quota"), |quota| quota["status"]["used"]["pods"] == "0").await;
        admin.wait_for_code(&format!("{NAMESPACES}/{namespace}/serviceaccounts/default"), 200).await;
    }
    namespaces
}

/// Successive indexes go round the namespaces.
async fn create_pod(admin: &Client, namespaces: &[String], prefix: &str, index: usize) {
    let mut pod = pod(&format!("{prefix}-{index}"));
    pod["spec"]["containers"][0]["resources"] =
        json!({ "requests": { "cpu": "100m" }, "limits": { "memory": "64Mi" } });
    admin.post(&format!("{NAMESPACES}/{}/pods", namespaces[index % namespaces.len()]), &pod).await.ok();
}

async fn create_pods(admin: &Client, namespaces: &[String], prefix: &str, count: usize) {
    stream::iter(0..count)
        .for_each_concurrent(CLIENTS, |index| create_pod(admin, namespaces, prefix, index))
        .await;
}
