//! Creating and listing Spaces, and memory at rest.

use serde_json::json;
use stallage_testkit::objects::{NAMESPACES, SPACES, named, space};

use super::Bench;
use super::measure::{Target, interleave, print_ratio, print_row, resident_mib};

const NAMESPACES_AROUND: usize = 1000;

pub(super) async fn run(bench: &Bench) {
    let rig = bench.rig("tenancy");
    rig.leader().await;
    print_row("Resident memory, idle", ["", ""], resident_mib(&rig), " MiB", Target::AtMost(20.0));

    let admin = rig.admin().await;
    for (measure, account, rules) in [
        ("Space create, against a bare namespace", "open", json!({})),
        ("The same under a Space limit", "limited", json!({ "limit": 1000 })),
    ] {
        let member = rig.tenant(account, &rules, &[]).await;
        let samples = interleave(
            200,
            async |round| drop(member.post(SPACES, &space(&format!("{account}-{round}"))).await.ok()),
            async |round| drop(admin.post(NAMESPACES, &named(&format!("bare-{account}-{round}"))).await.ok()),
        );
        print_ratio(measure, &samples.await, Target::AtMost(5.0));
    }

    let member = rig.tenant("few", &json!({}), &["few-1", "few-2", "few-3", "few-4", "few-5"]).await;
    for index in admin.get(NAMESPACES).await.names().len()..NAMESPACES_AROUND {
        admin.post(NAMESPACES, &named(&format!("filler-{index}"))).await.ok();
    }
    let samples = interleave(
        1000,
        async |_| assert_eq!(member.get(SPACES).await.names().len(), 5),
        async |_| drop(member.get(&format!("{NAMESPACES}/few-1")).await.ok()),
    );
    print_ratio(
        "List 5 own Spaces among 1,000 namespaces, against a GET of one",
        &samples.await,
        Target::AtMost(1.5),
    );
}
