//! The Secret that a webhook's server takes its certificate from, when nobody else provides one.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::json;
use stallage_platform::install::digest;
use stallage_platform::status::Finding;
use stallage_platform::{Cluster, Error, Issued, path};
use stallage_serving::Refusal;

use crate::record::Record;
use crate::stored;

pub(crate) const LABEL: &str = "stallage.dev/webhook-certificate";
/// A digest of the certificate that Stallage issued. If the Secret holds another, it is someone else's now.
const ISSUED: &str = "stallage.dev/issued";
const NAMES: &str = "stallage.dev/issued-for";
const RENEW_AFTER: &str = "stallage.dev/renew-after";

pub(crate) fn entry<'a>(secret: &'a Secret, key: &str) -> &'a str {
    let bytes = secret.data.as_ref().and_then(|data| data.get(key));
    bytes.and_then(|bytes| str::from_utf8(&bytes.0).ok()).unwrap_or_default()
}

/// Issues or renews the Secret of `webhook` if that is due. Returns what is wrong with one that is not Stallage's.
pub(crate) async fn provide(
    cluster: &Cluster,
    webhook: &Record,
    neighbours: &[Arc<Record>],
) -> Result<Option<Finding>, Error> {
    let name = &webhook.spec.certificate_secret;
    let names = host_names(name, neighbours);
    if names.is_empty() {
        return Ok(None);
    }
    let secrets = path::within::<Secret>(&webhook.space);
    let current: Option<Secret> = stored::read(cluster, &path::item(&secrets, name)).await?;
    if let Some(current) = current.as_ref().filter(|current| !is_due(current, &names, Timestamp::now())) {
        let message =
            format!("Secret {name} has no ca.crt: add it, or delete the Secret so that Stallage issues one");
        return Ok(entry(current, "ca.crt")
            .trim()
            .is_empty()
            .then(|| Finding::not_ready("NoAuthority", message)));
    }

    // The server may go on showing its old certificate for a while, so the old CA stays trusted.
    let trusted = current.as_ref().map(|current| entry(current, "ca.crt")).unwrap_or_default();
    let issued = Issued::for_names(&names, trusted).map_err(Refusal::internal)?;
    let mut secret = json!({
        "metadata": {
            "name": name,
            "labels": { LABEL: "" },
            "annotations": { ISSUED: digest(&json!(issued.certificate)), NAMES: names.join(","), RENEW_AFTER: issued.renew_at },
        },
        "type": "kubernetes.io/tls",
        "stringData": { "ca.crt": issued.authorities, "tls.crt": issued.certificate, "tls.key": issued.key },
    });
    let call = match current {
        None => cluster.create(&secrets, &secret),
        Some(current) => {
            secret["metadata"]["resourceVersion"] = json!(current.resource_version());
            cluster.merge(&path::item(&secrets, name), &secret)
        }
    };
    call.metadata_only().run().await.map(|()| None)
}

/// The names of all Services whose servers take this Secret. SpaceWebhooks in one Space can share it.
fn host_names(secret: &str, webhooks: &[Arc<Record>]) -> Vec<String> {
    let sharing =
        webhooks.iter().filter(|webhook| !secret.is_empty() && webhook.spec.certificate_secret == secret);
    let names = sharing.flat_map(|webhook| {
        let services = webhook.spec.webhooks.iter().filter_map(|entry| entry.client_config.service.as_ref());
        services.map(|service| format!("{}.{}.svc", service.name, webhook.space))
    });
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

fn is_due(secret: &Secret, names: &[String], now: Timestamp) -> bool {
    let noted = |key: &str| secret.annotations().get(key).map(String::as_str).unwrap_or_default();
    let issued: BTreeSet<&str> = noted(NAMES).split(',').collect();
    let covers = |name: &String| issued.contains(name.as_str());
    noted(ISSUED) == digest(&json!(entry(secret, "tls.crt")))
        && (!names.iter().all(covers)
            || noted(RENEW_AFTER).parse().ok().is_none_or(|due: Timestamp| now >= due))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_stallage_s_own_certificate_is_ever_due() {
        let secret = |issued: &str| {
            let annotations =
                json!({ ISSUED: digest(&json!(issued)), NAMES: "a,b", RENEW_AFTER: "2030-01-01T00:00:00Z" });
            serde_json::from_value(
                json!({ "metadata": { "annotations": annotations }, "data": { "tls.crt": "b3Vycw==" } }),
            )
            .unwrap()
        };
        for (issued, name, year, expected) in [
            ("ours", "b", 2029, false),
            ("ours", "b", 2031, true),
            ("ours", "c", 2029, true),
            ("replaced since", "c", 2031, false),
        ] {
            let now = format!("{year}-01-01T00:00:00Z").parse().unwrap();
            assert_eq!(is_due(&secret(issued), &[name.into()], now), expected, "{issued} {name} {year}");
        }
    }
}
