//! `stallage serve`: the order in which a replica starts and stops.

mod audit_options;
mod incumbent;
mod logging;
mod metrics;
mod options;
mod probes;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde_json::Value;
use stallage_api::{audit, tenancy};
use stallage_platform::install::{Address, DirectReviews, Registrar};
use stallage_platform::{Capability, Cluster, Platform, path};
use stallage_serving::Routes;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub(crate) use self::options::Options;
use self::probes::{Phase, Probes};
use crate::{capabilities, client, signals};

/// How long to wait for kube-apiserver to reach an external address before going on without.
const ROUTE_PATIENCE: Duration = Duration::from_secs(10);
const LISTEN_BACKLOG: u32 = 1024;

/// A replica that is serving.
struct Serving {
    platform: Arc<Platform>,
    controllers: Vec<stallage_platform::Controller>,
    listening: JoinHandle<Result<(), rustls::Error>>,
    reporting: JoinHandle<()>,
}

pub(crate) async fn run(options: Options) -> anyhow::Result<()> {
    logging::start(&options.log, options.log_format)?;
    let interrupted = signals::interruption()?;
    let probes = Probes::serve(options.health_probe_bind_address, options.metrics_bind_address)?;
    let (delay, closing) = (Duration::from_secs(options.shutdown_delay), CancellationToken::new());
    let Some(serving) = interrupted.run_until_cancelled(Box::pin(start(options, &closing))).await else {
        return Ok(());
    };
    let Serving { platform, controllers, listening, reporting } = serving?;
    probes.enter(Phase::Serving(platform.clone()));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "ready");

    // The lead is handed over at once, but requests keep coming until the Service has dropped this replica.
    tokio::join!(platform.lead(controllers, interrupted.clone()), async {
        interrupted.cancelled().await;
        tracing::info!("shutting down");
        probes.enter(Phase::Stopping(platform.clone()));
        sleep(delay).await;
    });
    closing.cancel();
    listening.await??;
    Ok(reporting.await?)
}

async fn start(options: Options, closing: &CancellationToken) -> anyhow::Result<Serving> {
    let audit = options.audit.settings()?;
    // Bound now, so that a taken port fails fast. It refuses connections until there is something to answer.
    let socket = options.bind_address.bind("--bind-address")?;
    let api_server = client::load(options.kubeconfig.as_deref(), options.context.clone()).await?;
    let cluster = Cluster::new(api_server.clone())?;
    cluster.memory.set_limit(options.account_memory);
    let identity = cluster.whoami().await.context("cannot sign in to the cluster; check --kubeconfig")?;
    let mode = options.secrets.resolve(&cluster).await?;
    let settings = options.settings(stallage_secrets::Settings { mode, api_server }, audit);
    let certificates = options.certificates();
    let installation = options.installation.run_as(identity);
    if !options.take_over {
        incumbent::ask_to_replace(&cluster, &installation).await?;
    }
    let (routes_to_stallage, standalone): (Vec<Value>, Vec<Value>) =
        capabilities::manifests(&installation, mode, settings.audit.is_some())
            .into_iter()
            .partition(Registrar::routes_to_stallage);

    let platform = Platform::start(cluster, installation, certificates, standalone).await?;
    let (started, direct) = tokio::join!(
        capabilities::start(&platform, settings),
        DirectReviews::follow(&platform.cluster, &platform.installation)
    );
    let (Capability { views, reviewers, controllers }, journal) = started?;
    let audit_api = journal.is_some().then_some((audit::GROUP, audit::VERSION));
    let reporting =
        tokio::spawn(platform.join(closing.clone()).await.context("cannot announce this replica")?);

    let routes =
        Routes::new(views, reviewers, platform.clone(), &mut platform.metrics.lock(), closing.clone())
            .with_direct_reviews(move |endpoint| direct.are_taken_at(endpoint))
            .with_journal(journal);
    let port = stallage_serving::Port {
        listener: socket.listen(LISTEN_BACKLOG)?,
        certificate: platform.certificate.clone(),
        http2: !options.disable_http2,
    };
    let listening = tokio::spawn(stallage_serving::serve(port, platform.front_proxy.clone(), routes));
    platform
        .registrar
        .register(&routes_to_stallage)
        .await
        .context("cannot register Stallage's API and webhooks")?;
    // A Service leads only to ready replicas, so only an external address can be tried first.
    if matches!(platform.installation.address, Address::External { .. })
        && !platform.installation.https_tunnel
    {
        for (group, version) in [(tenancy::GROUP, tenancy::VERSION)].into_iter().chain(audit_api) {
            await_route(&platform.cluster, group, version).await;
        }
    }
    Ok(Serving { platform, controllers, listening, reporting })
}

/// Waits until kube-apiserver passes requests on, and tells clients of the views.
async fn await_route(cluster: &Cluster, name: &str, version: &str) {
    let routed = async {
        let version = path::group_version(name, version);
        let aggregated = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
        let is_current = |group: &Value| {
            group["metadata"]["name"] == name && group["versions"][0]["freshness"] == "Current"
        };
        loop {
            if cluster.get(&version).run().await.is_ok()
                && let Ok(discovery) = cluster.get("/apis").accept(aggregated).send::<Value>().await
                && discovery["items"].as_array().is_some_and(|groups| groups.iter().any(is_current))
            {
                return;
            }
            sleep(Duration::from_millis(50)).await;
        }
    };
    if timeout(ROUTE_PATIENCE, routed).await.is_err() {
        tracing::warn!("kube-apiserver does not reach this replica yet; check --external-url");
    }
}
