//! Finding a webhook's pods, and calling one.
//!
//! The relay never goes by a Service's address or endpoints, which a tenant can point anywhere.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::{MutatingWebhook, ServiceReference};
use k8s_openapi::api::core::v1::{Pod, Secret, Service};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::core::ObjectList;
use stallage_platform::{Cluster, path, root_cause};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::trust;
use crate::certificate;
use crate::record::Record;

/// Pods are looked up while they are being called, so that idle webhooks cost no watch.
const FRESH: Duration = Duration::from_secs(3);
/// How soon to look again after a failure.
const FRESH_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// Enough for a patch that replaces the largest object.
const MAX_REPLY_MIB: usize = 4;
const MAX_PODS: usize = 8;

#[derive(Default)]
pub(super) struct Backend {
    found: Mutex<Option<(Instant, Result<Servers, String>)>>,
    turn: AtomicUsize,
}

#[derive(Default)]
struct Servers {
    authorities: Vec<u8>,
    /// One client for each pod, with its open connections.
    clients: BTreeMap<SocketAddr, reqwest::Client>,
}

impl Backend {
    /// Sends an AdmissionReview with `request`, and returns the body of the reply.
    pub(super) async fn exchange(
        &self,
        cluster: &Cluster,
        webhook: &Record,
        entry: &MutatingWebhook,
        request: &str,
    ) -> Result<Vec<u8>, String> {
        let service = entry.client_config.service.as_ref().ok_or("it names no Service")?;
        let url = format!(
            "https://{}.{}.svc{}",
            service.name,
            webhook.space,
            service.path.as_deref().unwrap_or_default()
        );
        // The two versions differ only in name.
        let version = if entry.admission_review_versions.iter().any(|version| version == "v1") {
            "v1"
        } else {
            "v1beta1"
        };
        let send = async |max_age: Duration| {
            let body = format!(
                r#"{{"apiVersion":"admission.k8s.io/{version}","kind":"AdmissionReview","request":{request}}}"#
            );
            let client =
                self.client(max_age, async |old| find(cluster, webhook, entry, service, old).await).await?;
            Ok::<_, String>(
                client.post(&url).header("content-type", "application/json").body(body).send().await,
            )
        };
        let response = match send(FRESH).await? {
            // Nothing was sent. The pod may have been replaced, or its certificate renewed.
            Err(error) if error.is_connect() => send(FRESH_AFTER_FAILURE).await?,
            response => response,
        };
        read(response.map_err(|error| root_cause(&error))?).await
    }

    async fn client(
        &self,
        max_age: Duration,
        find: impl AsyncFnOnce(Servers) -> Result<Servers, String>,
    ) -> Result<reqwest::Client, String> {
        let mut found = self.found.lock().await;
        let current = match found.take() {
            Some((at, servers))
                if at.elapsed() < if servers.is_ok() { max_age } else { FRESH_AFTER_FAILURE } =>
            {
                (at, servers)
            }
            stale => {
                let servers = find(stale.and_then(|(_, servers)| servers.ok()).unwrap_or_default()).await;
                (Instant::now(), servers)
            }
        };
        let clients = &found.insert(current).1.as_ref()?.clients;
        let next = clients.values().cycle().nth(self.turn.fetch_add(1, Relaxed) % clients.len().max(1));
        next.cloned().ok_or_else(|| "no pod is ready".into())
    }
}

async fn find(
    cluster: &Cluster,
    webhook: &Record,
    entry: &MutatingWebhook,
    reference: &ServiceReference,
    mut old: Servers,
) -> Result<Servers, String> {
    let (space, name) = (&webhook.space, &reference.name);
    let unreadable = |error| format!("cannot look up its pods: {error}");
    let service = cluster
        .get(&path::item(&path::within::<Service>(space), name))
        .optional::<Service>()
        .await
        .map_err(unreadable)?;
    let service = service.ok_or_else(|| format!("Service {name} does not exist"))?;
    let pods = cluster.get(&path::within::<Pod>(space)).query("labelSelector", selector_of(&service)?);
    let pods = pods.query("fieldSelector", "status.phase=Running").query("limit", "50");
    let pods: ObjectList<Pod> = pods.send().await.map_err(unreadable)?;
    let addresses = addresses(&service, reference.port.unwrap_or(443), &pods.items)?;

    let mut authorities = entry.client_config.ca_bundle.clone().unwrap_or_default().0;
    if authorities.is_empty() {
        let secret =
            cluster.get(&path::item(&path::within::<Secret>(space), &webhook.spec.certificate_secret));
        authorities =
            certificate::entry(&secret.optional().await.map_err(unreadable)?.unwrap_or_default(), "ca.crt")
                .into();
    }
    if authorities != old.authorities {
        old.clients.clear();
    }
    let connect = |address: SocketAddr| {
        let builder =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).http1_only();
        let builder = builder
            .resolve(&format!("{name}.{space}.svc"), address)
            .tls_backend_preconfigured(trust::only(&authorities)?);
        builder.pool_max_idle_per_host(16).build().map_err(|error| root_cause(&error))
    };
    let clients = addresses
        .into_iter()
        .map(|address| Ok((address, old.clients.remove(&address).map_or_else(|| connect(address), Ok)?)));
    Ok(Servers { clients: clients.collect::<Result<_, String>>()?, authorities })
}

/// The label selector of a Service that the relay can serve.
pub(crate) fn selector_of(service: &Service) -> Result<String, String> {
    let (name, spec) = (service.name_any(), service.spec.as_ref());
    if spec.is_some_and(|spec| spec.type_.as_deref() == Some("ExternalName")) {
        return Err(format!(
            "Service {name} is an ExternalName, which leads out of the Space: give it a selector and type ClusterIP"
        ));
    }
    match spec.and_then(|spec| spec.selector.as_ref()).filter(|selector| !selector.is_empty()) {
        Some(selector) => {
            Ok(selector.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","))
        }
        None => Err(format!(
            "Service {name} has no selector, and hand-written endpoints are not followed: give it one"
        )),
    }
}

/// Where the ready ones among `pods` serve `port` of the Service.
fn addresses(service: &Service, port: i32, pods: &[Pod]) -> Result<Vec<SocketAddr>, String> {
    let mut ports = service.spec.iter().flat_map(|spec| spec.ports.iter().flatten());
    let exposed = ports
        .find(|exposed| exposed.port == port)
        .ok_or_else(|| format!("Service {} has no port {port}", service.name_any()))?;
    let address = |pod: &Pod| {
        let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
        let ready = status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True");
        let ip: IpAddr = status.pod_ip.as_ref()?.parse().ok()?;
        let number = match &exposed.target_port {
            Some(IntOrString::String(name)) => {
                let mut ports = spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
                ports.find(|port| port.name.as_ref() == Some(name))?.container_port
            }
            Some(IntOrString::Int(number)) => *number,
            None => port,
        };
        let usable = ready
            && pod.metadata.deletion_timestamp.is_none()
            && spec.host_network != Some(true)
            && can_be_a_pod_s(ip);
        usable.then_some(SocketAddr::new(ip, number.try_into().ok()?))
    };
    let addresses: Vec<_> = pods.iter().filter_map(address).take(MAX_PODS).collect();
    if addresses.is_empty() {
        return Err(format!(
            "Service {} selects no pod that is ready and off the host's network",
            service.name_any()
        ));
    }
    Ok(addresses)
}

/// Whoever may write a pod's status can claim any address. Clouds keep their credentials at link-local ones.
fn can_be_a_pod_s(ip: IpAddr) -> bool {
    let is_link_local = match ip.to_canonical() {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_link_local || ip.is_unspecified() || ip.is_multicast())
}

async fn read(mut response: reqwest::Response) -> Result<Vec<u8>, String> {
    let status = response.status();
    if !status.is_success() {
        let note = if status.is_redirection() { ", and redirects are not followed" } else { "" };
        return Err(format!("it answered with status {}{note}", status.as_u16()));
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| root_cause(&error))? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_REPLY_MIB << 20 {
            return Err(format!("its reply is larger than {MAX_REPLY_MIB} MiB"));
        }
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_ready_pod_on_the_pod_network_is_called() {
        let service = json!({ "metadata": { "name": "s" }, "spec": { "ports": [{ "port": 443, "targetPort": "https" }] } });
        let service: Service = serde_json::from_value(service).unwrap();
        let found = |change: Value| {
            let mut pod = json!({
                "metadata": {},
                "spec": { "containers": [{ "name": "c", "ports": [{ "name": "https", "containerPort": 8443 }] }] },
                "status": { "podIP": "10.0.0.1", "conditions": [{ "type": "Ready", "status": "True" }] },
            });
            json_patch::merge(&mut pod, &change);
            addresses(&service, 443, &[serde_json::from_value(pod).unwrap()])
        };
        assert_eq!(found(json!({})), Ok(vec!["10.0.0.1:8443".parse().unwrap()]));
        for change in [
            json!({ "spec": { "hostNetwork": true } }),
            json!({ "status": { "conditions": [] } }),
            json!({ "metadata": { "deletionTimestamp": "2030-01-01T00:00:00Z" } }),
            json!({ "status": { "podIP": "169.254.1.1" } }),
            json!({ "status": { "podIP": "::ffff:169.254.1.1" } }),
        ] {
            assert!(found(change.clone()).unwrap_err().contains("selects no pod that is ready"), "{change}");
        }
        assert_eq!(addresses(&service, 80, &[]), Err("Service s has no port 80".into()));
    }
}
