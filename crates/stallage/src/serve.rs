//! `stallage serve`: the order in which a replica starts and stops.

mod audit_options;
mod incumbent;
mod logging;
mod metrics;
mod options;
mod probes;
mod supervision;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use serde_json::Value;
use stallage_api::{audit, tenancy};
use stallage_platform::install::{Address, DirectReviews, Registrar};
use stallage_platform::{Capability, Cluster, Platform, path, tasks};
use stallage_serving::{Routes, keepalive};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub(crate) use self::options::Options;
use self::probes::{Phase, Probes};
use crate::{capabilities, client, signals};

/// How long to wait for kube-apiserver to reach an external address before going on without.
const ROUTE_PATIENCE: Duration = Duration::from_secs(10);

/// A replica that is serving.
struct Serving {
    platform: Arc<Platform>,
    controllers: Vec<stallage_platform::Controller>,
    /// What the listener returns.
    listening: oneshot::Receiver<std::io::Result<()>>,
    reporting: JoinHandle<()>,
}

pub(crate) async fn run(options: Options) -> anyhow::Result<()> {
    logging::start(&options.log, options.log_format)?;
    let interrupted = signals::interruption()?;
    let probes = Probes::serve(options.health_probe_bind_address, options.metrics_bind_address)?;
    let closing = CancellationToken::new();
    let stop = |fault| {
        probes.enter(Phase::Failed(fault));
        interrupted.cancel();
        // At once, since a cache may be frozen.
        closing.cancel();
    };
    supervision::supervise(Box::pin(replica(options, &probes, &interrupted, &closing)), stop).await
}

/// Leads until `interrupted`, and serves until `closing`, which follows.
async fn replica(
    options: Options,
    probes: &Probes,
    interrupted: &CancellationToken,
    closing: &CancellationToken,
) -> anyhow::Result<()> {
    let delay = Duration::from_secs(options.shutdown_delay);
    let Some(serving) = interrupted.run_until_cancelled(Box::pin(start(options, closing))).await else {
        return Ok(());
    };
    let Serving { platform, controllers, listening, reporting } = serving?;
    probes.enter(Phase::Serving(platform.clone()));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "ready");

    let leading =
        tasks::supervised("the election of a leader", platform.lead(controllers, interrupted.clone()));
    // The lead is handed over at once, but requests keep coming until the Service has dropped this replica.
    let stopping = async {
        tokio::join!(leading, async {
            interrupted.cancelled().await;
            tracing::info!("shutting down");
            probes.enter(Phase::Stopping(platform.clone()));
            closing.run_until_cancelled(sleep(delay)).await;
        });
        closing.cancel();
    };
    // A listener that fails stops the replica.
    let ((), listened) = tokio::join!(stopping, listening.inspect(|_| interrupted.cancel()));
    reporting.await?;
    listened?.context("cannot listen at --bind-address")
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
    let reporting = platform.join(closing.clone()).await.context("cannot announce this replica")?;
    let reporting = tokio::spawn(tasks::supervised("the renewal of this replica's Lease", reporting));

    let routes =
        Routes::new(views, reviewers, platform.clone(), &mut platform.metrics.lock(), closing.clone())
            .with_direct_reviews(move |endpoint| direct.are_taken_at(endpoint))
            .with_journal(journal);
    let port = stallage_serving::Port {
        listener: keepalive::listen(socket)?,
        certificate: platform.certificate.clone(),
        http2: !options.disable_http2,
        readiness: platform.clone(),
    };
    let (outcome, listening) = oneshot::channel();
    let listener = stallage_serving::serve(port, platform.front_proxy.clone(), routes);
    tasks::spawn("the listener", listener.map(|listened| drop(outcome.send(listened))));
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
