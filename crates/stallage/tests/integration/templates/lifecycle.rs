//! Taking over from kiosk, restarting, losing the CRDs, and a narrowed identity.

use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use stallage_testkit::objects::{NAMESPACES, RBAC, STORED_ACCOUNTS, binding, user};
use stallage_testkit::{Client, Rig, Run, eventually};

use super::{
    CONFIG, TEMPLATES, cluster_role, config_map, deploy, failure, instance, instances, inventory, maps,
    object, set_manifests, team, template, wait_for_data,
};
use crate::own_rig;

/// Stores an instance and its ConfigMap as kiosk does. Returns the ConfigMap.
async fn deploy_as_kiosk(admin: &Client, namespace: &str, instance: &Value, mut map: Value) -> Value {
    let mut stored = admin.post(&instances(namespace), instance).await.ok();
    let name = stored["metadata"]["name"].clone();
    map["metadata"]["namespace"] = namespace.into();
    map["metadata"]["ownerReferences"] = json!([{
        "apiVersion": stored["apiVersion"], "kind": stored["kind"], "name": name, "uid": stored["metadata"]["uid"],
        "controller": true, "blockOwnerDeletion": true,
    }]);
    let mut packed = GzEncoder::new(Vec::new(), flate2::Compression::default());
    packed.write_all(serde_saphyr::to_string(&map).unwrap().as_bytes()).unwrap();
    stored["status"] = json!({
        "status": "Deployed", "observedAt": "2024-01-01T00:00:00Z", "templateResourceVersion": "375",
        "templateManifests": BASE64_STANDARD.encode(packed.finish().unwrap()),
    });
    let written =
        admin.put(&format!("{}/{}/status", instances(namespace), name.as_str().unwrap()), &stored).await.ok();
    assert_eq!(written["status"], stored["status"]);
    admin.post(&format!("{}?fieldManager=Go-http-client", maps(namespace)), &map).await.ok()
}

/// The writes to instances, Templates, LimitRanges and Secrets that kube-apiserver has been sent.
async fn writes(admin: &Client) -> f64 {
    let metrics = admin.get("/metrics").await.ok();
    let is_write = |line: &&str| {
        line.starts_with("apiserver_request_total{")
            && line.contains(r#"dry_run="""#)
            && ["APPLY", "PATCH", "PUT", "DELETE"]
                .iter()
                .any(|verb| line.contains(&format!("verb=\"{verb}\"")))
            && ["template", "secrets", "limitranges"]
                .iter()
                .any(|resource| line.contains(&format!("resource=\"{resource}")))
    };
    let counted = metrics.as_str().unwrap().lines().filter(is_write);
    counted.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[tokio::test]
async fn instances_outlast_kiosk_a_restart_and_their_crds() {
    let rig = own_rig("templates-lifecycle", 1, &[]);
    let admin = rig.admin().await;
    take_over_from_kiosk(&rig, &admin).await;
    restart_without_a_write(&rig, &admin).await;
    lose_the_crds(&rig, &admin).await;
}

async fn take_over_from_kiosk(rig: &Rig, admin: &Client) {
    rig.replica(0).process.kill();
    rig.kubectl().run("delete validatingwebhookconfigurations --all").ok();
    let (old, new) = (json!({ "version": "old", "dropped": "1" }), json!({ "version": "new" }));
    for name in ["base", "fixed", "synced"] {
        admin.post(TEMPLATES, &template(name, &[config_map(name, &new)])).await.ok();
    }
    let entries = json!([{ "metadata": { "creationTimestamp": null }, "spec": { "template": "base" } }]);
    let spec = json!({ "spec": { "subjects": [user("john")], "space": { "templateInstances": entries } } });
    admin.post(STORED_ACCOUNTS, &object("config.kiosk.sh/v1alpha1", "Account", "old", spec)).await.ok();
    let mut required = instance("", &json!({ "template": "base" }));
    required["metadata"]["generateName"] = "base-".into();
    let mut before = Vec::new();
    for namespace in ["intact", "tampered"] {
        admin
            .post(
                NAMESPACES,
                &json!({ "metadata": { "name": namespace, "labels": { "kiosk.sh/account": "old" } } }),
            )
            .await
            .ok();
        before.push(deploy_as_kiosk(admin, namespace, &required, config_map("base", &old)).await);
    }
    for (name, sync) in [("fixed", false), ("synced", true)] {
        let optional = instance(name, &json!({ "template": name, "sync": sync }));
        before.push(deploy_as_kiosk(admin, "intact", &optional, config_map(name, &old)).await);
    }
    let paths = [("intact", "base"), ("tampered", "base"), ("intact", "fixed"), ("intact", "synced")];
    let [base, tampered, fixed, synced] =
        paths.map(|(namespace, name)| format!("{}/{name}", maps(namespace)));
    admin.merge(&tampered, &json!({ "data": { "version": "mine", "backdoor": "1" } })).await.ok();
    admin.merge(&synced, &json!({ "data": { "added": "kept" } })).await.ok();

    rig.restart(0);
    let is_read = |instance: &Value| {
        let status = &instance["status"];
        status["conditions"][0]["status"] == "True"
            && inventory(status).len() == 1
            && status["templateManifests"].is_null()
    };
    let all = format!("{CONFIG}/templateinstances");
    admin
        .wait_for(&all, |list| {
            list["items"].as_array().is_some_and(|items| items.len() == 4 && items.iter().all(is_read))
        })
        .await;
    let expected = [old.clone(), new.clone(), old.clone(), json!({ "version": "new", "added": "kept" })];
    for ((path, before), data) in [&base, &tampered, &fixed, &synced].into_iter().zip(&before).zip(expected) {
        let after = admin.get(path).await.ok();
        assert_eq!(
            (&after["metadata"]["uid"], &after["data"]),
            (&before["metadata"]["uid"], &data),
            "{path}"
        );
    }
    assert_eq!(admin.get(&fixed).await.ok(), before[2]);
    let john = admin.as_user("john");
    john.wait_for_code(&base, 200).await;
    john.delete(&base).await.refused(403, "managed for the Account");
    admin.delete(&base).await.ok();
    wait_for_data(admin, &base, &old).await;
    admin.merge(&format!("{}/fixed", instances("intact")), &json!({ "spec": { "sync": true } })).await.ok();
    wait_for_data(admin, &fixed, &new).await;
}

async fn restart_without_a_write(rig: &Rig, admin: &Client) {
    let limits = object(
        "v1",
        "LimitRange",
        "l",
        json!({ "spec": { "limits": [{ "type": "Container", "default": { "cpu": 0.5 } }] } }),
    );
    admin.post(TEMPLATES, &template("wide", &[limits, cluster_role("wide", "get")])).await.ok();
    admin
        .wait_for(&format!("{TEMPLATES}/wide"), |template| {
            template["metadata"]["finalizers"] == json!(["orphan"])
        })
        .await;
    deploy(admin, "intact", "wide", &json!({ "template": "wide", "sync": true })).await;
    admin.wait_until_ready(&format!("{}/fixed", instances("intact"))).await;

    let before = writes(admin).await;
    rig.replica(0).process.terminate(std::time::Duration::from_secs(30));
    rig.restart(0);
    let passes = r#"stallage_reconciliations_total{controller="template-instances"}"#;
    eventually("every instance has been looked at", async || rig.metric(0, passes) >= 5.0).await;
    assert!((writes(admin).await - before).abs() < 0.5);
}

async fn lose_the_crds(rig: &Rig, admin: &Client) {
    rig.kubectl().run("delete templateinstance synced -n intact").ok();
    admin.wait_for_code(&format!("{}/synced", maps("intact")), 404).await;

    let paths = [
        format!("{}/base", maps("intact")),
        format!("{}/fixed", maps("intact")),
        format!("{NAMESPACES}/intact/limitranges/l"),
        format!("{RBAC}/clusterroles/wide"),
    ];
    let mut uids = Vec::new();
    for path in &paths {
        uids.push(admin.get(path).await.ok()["metadata"]["uid"].take());
    }
    rig.kubectl()
        .run("delete crd templates.config.kiosk.sh templateinstances.config.kiosk.sh --wait=false")
        .ok();
    // Stallage puts the CRD back, and then the mandatory instance.
    failure(admin, "intact", "base-mandatory", "TemplateNotFound", "").await;
    admin.wait_for(TEMPLATES, |list| list["items"] == json!([])).await;
    for (path, uid) in paths.iter().zip(uids) {
        let metadata = admin.get(path).await.ok()["metadata"].take();
        assert_eq!((&metadata["uid"], &metadata["ownerReferences"]), (&uid, &Value::Null), "{path}");
    }
}

#[tokio::test]
async fn a_narrowed_identity_applies_and_prunes_only_what_it_may() {
    let rig = own_rig("templates-identity", 1, &["--template-identity=applier"]);
    let admin = rig.admin().await;
    for command in [
        "delete clusterrolebinding stallage-templates",
        "create clusterrole impersonate --verb=impersonate --resource=users --resource-name=applier",
        "create clusterrolebinding impersonate --clusterrole=impersonate --serviceaccount=stallage-system:stallage",
        "create clusterrole applier --verb=create,update,patch --resource=configmaps",
        "create clusterrole pruner --verb=delete --resource=configmaps",
        "create clusterrolebinding applier --clusterrole=applier --user=applier",
    ] {
        rig.kubectl().run(command).ok();
    }
    let [a, b] = ["a", "b"].map(|name| config_map(name, &json!({})));
    admin.post(TEMPLATES, &template("narrow", &[a.clone(), b])).await.ok();
    let member = team(&rig, "narrow", &[json!({ "template": "narrow", "sync": true })], &["narrow-1"]).await;

    set_manifests(&admin, "narrow", &[a.clone(), cluster_role("narrow", "get")]).await;
    failure(
        &member,
        "narrow-1",
        "narrow-mandatory",
        "ApplyManifests",
        r#"User "applier" cannot patch resource "clusterroles""#,
    )
    .await;
    set_manifests(&admin, "narrow", &[a]).await;
    let status =
        failure(&member, "narrow-1", "narrow-mandatory", "PruneManifests", r#"User "applier" cannot delete"#)
            .await;
    assert_eq!(inventory(&status), ["a", "b"]);
    admin
        .post(&format!("{RBAC}/clusterrolebindings"), &binding("pruner", "pruner", &user("applier")))
        .await
        .ok();
    let pruned = member.wait_until_ready(&format!("{}/narrow-mandatory", instances("narrow-1"))).await;
    assert_eq!(inventory(&pruned["status"]), ["a"]);
    member.get(&format!("{}/b", maps("narrow-1"))).await.refused(404, "not found");
}
