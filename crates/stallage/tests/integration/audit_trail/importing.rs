//! `stallage audit import`. Its formats are tested beside the parser.

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use stallage_sandbox::Child;
use stallage_testkit::{Rig, Run};

use super::{arrival, event, list, objects};

pub(super) async fn files_are_imported_once_and_skips_reported(rig: &Rig) {
    let member = rig.tenant("logs", &json!({}), &["logs"]).await;
    let (dir, line) = (rig.dir().join("logs"), |pod| format!("{}\n", event("logs", "filed", pod)));
    fs::create_dir(&dir).unwrap();
    let mut rotated =
        GzEncoder::new(fs::File::create(dir.join("audit-1.log.gz")).unwrap(), Compression::fast());
    rotated.write_all(line("rotated").as_bytes()).unwrap();
    rotated.finish().unwrap();
    let mut old = event("logs", "filed", "before-the-space");
    old["requestReceivedTimestamp"] = "2020-01-01T00:00:00Z".into();
    fs::write(dir.join("audit.log"), format!("{old}\n{}{}", line("current"), &line("cut")[..50])).unwrap();

    let import = |arguments: &str| rig.stallage().args(["audit", "import"]).arg(&dir).run(arguments);
    import("--as logs").refused("cannot create resource \"imports\"");
    assert_eq!(import("--dry-run").ok(), "read 3 events, skipped 1 (dry run)\n");
    let first = import("");
    assert!(first.stderr.contains("audit.log: skipped line 3: the JSON is cut short"), "{first:?}");
    assert_eq!(first.ok(), "imported 3 events, 0 were there already, skipped 1\n");
    assert_eq!(import("").ok(), "imported 0 events, 3 were there already, skipped 1\n");
    assert_eq!(objects(&list(&member, "user=filed").await), ["current", "rotated"]);
    assert_eq!(list(&rig.admin().await, "user=filed").await.len(), 3);
    rig.stallage().feed("audit import -", "a,b\n").refused("found no audit event");

    let mut command = rig.stallage();
    command.args(["audit", "import", "--follow"]).arg(dir.join("live.log"));
    fs::write(dir.join("live.log"), line("first")).unwrap();
    let _follower = Child::spawn(command, &rig.dir().join("log/import.log")).unwrap();
    arrival(&member, "user=filed,objectRef.name=first").await;
    fs::rename(dir.join("live.log"), dir.join("live-1.log")).unwrap();
    fs::write(dir.join("live.log"), line("second")).unwrap();
    arrival(&member, "user=filed,objectRef.name=second").await;
}
