//! ExternalSecrets and their fence.

use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use stallage_sandbox::{Child, free_port, vault_program};
use stallage_testkit::objects::{ACCOUNTS, NAMESPACES, SPACES, space};
use stallage_testkit::{Client, Run, eventually};

use crate::{repository, shared};

const API: &str = "/apis/external-secrets.io/v1";

fn object(kind: &str, name: &str, spec: &Value) -> Value {
    json!({ "apiVersion": "external-secrets.io/v1", "kind": kind, "metadata": { "name": name }, "spec": spec })
}

async fn wait_for_value(client: &Client, secret: &str, key: &str, value: &str) {
    client.wait_for(secret, |secret| secret["data"][key] == BASE64_STANDARD.encode(value)).await;
}

async fn wait_for_message(client: &Client, path: &str, part: &str) {
    let says =
        |it: &Value| it["status"]["conditions"][0]["message"].as_str().is_some_and(|it| it.contains(part));
    client.wait_for(path, says).await;
}

#[tokio::test]
async fn the_example_syncs_is_repaired_and_stays_inside_its_fence() {
    let (rig, externals) = (shared(), format!("{API}/namespaces/green-app/externalsecrets"));
    let (admin, secret) = (rig.admin().await, format!("{NAMESPACES}/green-app/secrets/db"));
    let member = admin.as_user("green");
    rig.kubectl().current_dir(repository("examples/secrets")).run("apply -f fake.yaml").ok();
    member.post(SPACES, &space("green-app")).await.ok();
    member.wait_for_code(&externals, 200).await;
    let apply = "apply --as green -n green-app -f external-secret.yaml";
    rig.kubectl().current_dir(repository("examples/secrets")).run(apply).ok();
    let url = "postgres://green:swordfish@db";
    wait_for_value(&member, &secret, "url", url).await;
    member.wait_until_ready(&format!("{externals}/db")).await;
    member.merge(&secret, &json!({ "stringData": { "url": "edited" } })).await.ok();
    wait_for_value(&member, &secret, "url", url).await;
    member.delete(&secret).await.ok();
    wait_for_value(&member, &secret, "url", url).await;

    let external = |name: &str, set: &Value| {
        let store = json!({ "kind": "ClusterSecretStore", "name": "demo" });
        object("ExternalSecret", name, &json!({ "secretStoreRef": store, "dataFrom": [set] }))
    };
    for (set, code, reason) in [
        (json!({ "extract": { "key": "teams/red/db" } }), 403, "outside the prefixes"),
        (json!({ "extract": { "key": "teams/green/../red/db" } }), 403, "write it out plainly"),
        (json!({ "extract": { "key": "teams/green/..%2Fred" } }), 403, "write it out plainly"),
        (json!({ "find": { "path": "teams/red" } }), 403, "outside the prefixes"),
        (json!({ "sourceRef": { "generatorRef": {} } }), 422, r#"does not implement "generatorRef""#),
    ] {
        member.post(&externals, &external("refused", &set)).await.refused(code, reason);
    }
    member.post(&externals, &external("all", &json!({ "find": { "name": { "regexp": "db" } } }))).await.ok();
    let found = member.wait_for(&format!("{NAMESPACES}/green-app/secrets/all"), |_| true).await;
    assert!(found["data"].as_object().unwrap().keys().eq(["teams_green_db"]));

    admin.merge(&format!("{ACCOUNTS}/green"), &json!({ "spec": { "secrets": null } })).await.ok();
    wait_for_message(&member, &format!("{externals}/db"), "is not granted").await;
    wait_for_value(&member, &secret, "url", url).await;
}

#[tokio::test]
async fn only_vault_s_definite_not_found_deletes() {
    let (rig, address) = (shared(), format!("127.0.0.1:{}", free_port().unwrap()));
    let (program, server) = (vault_program().unwrap(), format!("http://{address}"));
    let mut command = Command::new(&program);
    command.args([
        "server",
        "-dev",
        "-dev-no-store-token",
        "-dev-root-token-id=root",
        "-dev-listen-address",
        &address,
    ]);
    let mut process = Child::spawn(command, &rig.dir().join("log/vault.log")).unwrap();
    let vault = |arguments: &str| {
        Command::new(&program).env("VAULT_ADDR", &server).env("VAULT_TOKEN", "root").run(arguments)
    };
    eventually("Vault is up", async || vault("kv put secret/app/db password=first").code == Some(0)).await;

    let member = rig.tenant("vaulted", &json!({}), &["vaulted"]).await;
    let (secrets, api) = (format!("{NAMESPACES}/vaulted/secrets"), format!("{API}/namespaces/vaulted"));
    member
        .post(&secrets, &json!({ "metadata": { "name": "token" }, "stringData": { "token": "root" } }))
        .await
        .ok();
    let auth = json!({ "tokenSecretRef": { "name": "token", "key": "token" } });
    let provider = json!({ "vault": { "server": server, "path": "secret", "auth": auth } });
    let (stores, store) =
        (format!("{api}/secretstores"), object("SecretStore", "own", &json!({ "provider": provider })));
    member.wait_for_code(&stores, 200).await;
    member.post(&stores, &store).await.refused(403, "spec.secrets.endpoints");
    let grant = json!({ "spec": { "secrets": { "endpoints": [server] } } });
    rig.admin().await.merge(&format!("{ACCOUNTS}/vaulted"), &grant).await.ok();
    member.post(&stores, &store).await.ok();
    member.wait_until_ready(&format!("{stores}/own")).await;

    let spec = json!({
        "secretStoreRef": { "name": "own" }, "refreshInterval": "1s", "target": { "deletionPolicy": "Delete" },
        "data": [{ "secretKey": "password", "remoteRef": { "key": "app/db", "property": "password" } }],
    });
    member.post(&format!("{api}/externalsecrets"), &object("ExternalSecret", "db", &spec)).await.ok();
    let secret = format!("{secrets}/db");
    wait_for_value(&member, &secret, "password", "first").await;
    vault("kv delete secret/app/db").ok();
    member.wait_for_code(&secret, 404).await;
    vault("kv put secret/app/db password=second").ok();
    wait_for_value(&member, &secret, "password", "second").await;
    process.kill();
    wait_for_message(&member, &format!("{api}/externalsecrets/db"), "cannot call the store").await;
    wait_for_value(&member, &secret, "password", "second").await;
}
