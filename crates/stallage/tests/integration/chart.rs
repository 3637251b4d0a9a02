//! The chart, as far as it can be judged without a node. `cargo xtask e2e` runs it on one.

use serde_json::{Value, json};
use stallage_testkit::objects::NAMESPACES;
use stallage_testkit::{Outcome, Run};

use crate::{repository, shared};

fn template(values: &Value) -> Outcome {
    shared()
        .helm()
        .args(["template", "chart"])
        .arg(repository("charts/stallage"))
        .feed("-n own-chart -f -", values)
}

fn object(manifests: &str, kind: &str) -> Value {
    let objects: Vec<Value> = serde_saphyr::from_multiple(manifests).unwrap();
    objects
        .into_iter()
        .rfind(|object| object["kind"] == kind)
        .unwrap_or_else(|| panic!("no {kind} in {manifests}"))
}

#[tokio::test]
async fn it_lints_and_its_pods_meet_the_restricted_level() {
    let rig = shared();
    rig.helm().arg("lint").arg(repository("charts/stallage")).run("--strict").ok();
    let labels = json!({ "pod-security.kubernetes.io/warn": "restricted" });
    rig.admin()
        .await
        .post(NAMESPACES, &json!({ "metadata": { "name": "own-chart", "labels": labels } }))
        .await
        .ok();
    for values in [
        json!({}),
        json!({ "networkPolicy": { "enabled": true }, "certificates": { "source": "secret", "secretName": "tls" } }),
    ] {
        let manifests = template(&values).ok();
        rig.kubectl().feed("create --dry-run=server --warnings-as-errors -f -", &manifests).ok();
        assert_eq!(object(&manifests, "Deployment")["spec"]["replicas"], 2);
        assert_eq!(object(&manifests, "PodDisruptionBudget")["spec"]["maxUnavailable"], 1);
    }
}

#[test]
fn it_takes_kiosk_s_values_and_refuses_misspelt_ones() {
    let kiosk = json!({
        "replicaCount": 1, "image": "registry.example.com/stallage:1", "env": { "DEBUG": true },
        "kiosk": { "command": ["/kiosk"], "args": [], "resources": { "limits": { "cpu": "1" } } },
        "webhook": { "create": true }, "apiservice": { "create": true, "port": 8443 },
        "serviceAccount": { "name": "serviceaccount", "create": true, "clusterRole": "cluster-admin" },
        "service": { "type": "ClusterIP", "port": 443, "targetPort": 9443 },
    });
    let manifests = template(&kiosk).ok();
    let pod = object(&manifests, "Deployment")["spec"]["template"]["spec"].take();
    assert_eq!(
        (&pod["serviceAccountName"], &pod["containers"][0]["resources"]),
        (&json!("serviceaccount"), &kiosk["kiosk"]["resources"])
    );
    assert_eq!(pod["containers"][0]["env"][0], json!({ "name": "DEBUG", "value": "true" }));

    template(&json!({ "service": { "targetPort": 8080 } })).refused("must all differ");
    template(&json!({ "replicas": 3 })).refused("replicas");
    template(&json!({ "certificates": { "source": "secret" } })).refused("secretName");
}

#[test]
fn a_template_identity_takes_the_place_of_the_right_to_write_everything() {
    for (identity, writes_everything, last_verb) in
        [("", true, "escalate"), ("furnisher", false, "impersonate")]
    {
        let manifests = template(&json!({ "templates": { "identity": identity } })).ok();
        let rules = object(&manifests, "ClusterRole")["rules"].as_array().unwrap().clone();
        let is_unbounded =
            |rule: &Value| rule["apiGroups"] == json!(["*"]) && rule["verbs"].to_string().contains("create");
        assert_eq!(rules.iter().any(is_unbounded), writes_everything);
        assert!(rules.last().unwrap()["verbs"].to_string().contains(last_verb), "{rules:?}");
        assert_eq!(manifests.contains("--template-identity=furnisher"), !writes_everything);
    }
}

#[test]
fn cert_manager_issues_for_the_name_that_the_api_server_checks() {
    let manifests = template(&json!({ "certificates": { "source": "certManager" } })).ok();
    let (certificate, pod) = (
        object(&manifests, "Certificate"),
        object(&manifests, "Deployment")["spec"]["template"]["spec"].take(),
    );
    assert_eq!(certificate["spec"]["dnsNames"], json!(["chart-stallage.own-chart.svc"]));
    assert_eq!(certificate["spec"]["secretName"], pod["volumes"][1]["secret"]["secretName"]);
    let injection =
        format!("--inject-ca-from=own-chart/{}", certificate["metadata"]["name"].as_str().unwrap());
    assert!(pod["containers"][0]["args"].as_array().unwrap().contains(&injection.into()));
}

#[test]
fn the_trail_is_off_until_a_store_is_named() {
    assert!(!template(&json!({})).ok().contains("audit"));
    let sqlite = json!({ "store": "sqlite:/audit/trail.db" });
    template(&json!({ "audit": sqlite })).refused("set replicaCount to 1");
    template(&json!({ "audit": { "store": "mysql://db" } })).refused("must be sqlite:PATH or postgres://");

    let manifests = template(&json!({ "audit": sqlite, "replicaCount": 1 })).ok();
    let pod = object(&manifests, "Deployment")["spec"]["template"]["spec"].take();
    let claim = object(&manifests, "PersistentVolumeClaim")["metadata"]["name"].take();
    assert_eq!(pod["volumes"][1]["persistentVolumeClaim"]["claimName"], claim);
    assert_eq!(pod["containers"][0]["volumeMounts"][1]["mountPath"], "/audit");

    let secret = json!({ "name": "db" });
    let audit = json!({ "store": "postgres://u@db/a", "passwordSecret": secret, "caSecret": secret });
    let manifests = template(&json!({ "audit": audit, "metrics": { "alerts": { "enabled": true } } })).ok();
    let pod = object(&manifests, "Deployment")["spec"]["template"]["spec"].take();
    assert!(manifests.contains("--audit-store=postgres://u@db/a?sslrootcert=/audit-ca/ca.crt"));
    assert_eq!(
        pod["containers"][0]["env"][1]["valueFrom"]["secretKeyRef"],
        json!({ "name": "db", "key": "password" })
    );
    assert_eq!(object(&manifests, "PrometheusRule")["spec"]["groups"][1]["name"], "stallage-audit");
}

#[tokio::test]
async fn every_alert_is_about_a_metric_that_exists() {
    let rig = shared();
    rig.tenant("alerts", &json!({}), &[]).await;
    rig.leader().await;
    let manifests = template(
        &json!({ "metrics": { "alerts": { "enabled": true }, "serviceMonitor": { "enabled": true } } }),
    )
    .ok();
    assert_eq!(object(&manifests, "ServiceMonitor")["spec"]["endpoints"][0]["port"], "metrics");
    let (rules, served) =
        (object(&manifests, "PrometheusRule")["spec"].to_string(), rig.replica(0).metrics());
    let names: Vec<_> = rules
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("stallage_"))
        .collect();
    assert!(names.len() > 5, "{rules}");
    for name in names {
        assert!(served.lines().any(|line| line.starts_with(name)), "{name} is not in {served}");
    }
}
