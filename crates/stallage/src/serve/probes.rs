//! The two plain HTTP ports: health, and metrics.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use stallage_platform::Platform;
use tokio::sync::watch;

use super::LISTEN_BACKLOG;
use super::options::BindAddress;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Clone)]
pub(super) enum Phase {
    Starting,
    Serving(Arc<Platform>),
    Stopping(Arc<Platform>),
}

#[derive(Clone)]
pub(super) struct Probes(watch::Sender<Phase>);

impl Probes {
    /// Answers for the life of the process.
    pub(super) fn serve(health: BindAddress, metrics: BindAddress) -> anyhow::Result<Self> {
        let probes = Self(watch::Sender::new(Phase::Starting));
        for (address, flag, routes) in [
            (
                health,
                "--health-probe-bind-address",
                Router::new().route("/healthz", get(healthz)).route("/readyz", get(readyz)),
            ),
            (metrics, "--metrics-bind-address", Router::new().route("/metrics", get(report))),
        ] {
            let listener = address.bind(flag)?.listen(LISTEN_BACKLOG)?;
            tokio::spawn(axum::serve(listener, routes.with_state(probes.clone())).into_future());
        }
        Ok(probes)
    }

    pub(super) fn enter(&self, phase: Phase) {
        self.0.send_replace(phase);
    }

    fn phase(&self) -> Phase {
        self.0.borrow().clone()
    }
}

fn verdict(fault: Option<String>) -> Response {
    fault.map_or_else(
        || "ok".into_response(),
        |fault| (StatusCode::SERVICE_UNAVAILABLE, fault).into_response(),
    )
}

async fn healthz(State(probes): State<Probes>) -> Response {
    verdict(match probes.phase() {
        Phase::Serving(platform) => platform.stall(),
        Phase::Starting | Phase::Stopping(_) => None,
    })
}

async fn readyz(State(probes): State<Probes>) -> Response {
    verdict(match probes.phase() {
        Phase::Starting => Some("starting".into()),
        Phase::Serving(platform) => platform.staleness(),
        Phase::Stopping(_) => Some("shutting down".into()),
    })
}

async fn report(State(probes): State<Probes>) -> Response {
    let (Phase::Serving(platform) | Phase::Stopping(platform)) = probes.phase() else {
        return verdict(Some("starting".into()));
    };
    let mut text = String::new();
    match prometheus_client::encoding::text::encode(&mut text, &platform.metrics.lock()) {
        Ok(()) => ([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response(),
        Err(error) => verdict(Some(error.to_string())),
    }
}
