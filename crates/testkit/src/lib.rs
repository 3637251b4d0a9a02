//! What the integration tests and the benchmarks share: a [`Rig`] to run against, a [`Client`] to call it
//! with, and [`objects`] to send.
//!
//! Internal to Stallage: nothing here is a stable interface.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a panic is how a test fails")]

pub mod network;
pub mod objects;

mod balancer;
mod client;
mod command;
mod etcd;
mod link;
mod meter;
mod readme;
mod rig;
mod webhook_server;

use std::fmt::Debug;
use std::time::{Duration, Instant};

pub use client::{Client, Reply, Watch};
pub use command::{Outcome, Run};
pub use link::{Cut, Link};
pub use meter::Meter;
pub use readme::follow_readme;
pub use rig::{Rig, Setup};
pub use webhook_server::WebhookServer;

/// Long enough for anything on a loaded machine, a reservation's lapse included.
const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `observe` returns something that is `wanted`, and returns that. Fails with the last observation.
pub async fn until<T: Debug>(
    what: &str,
    mut observe: impl AsyncFnMut() -> T,
    wanted: impl Fn(&T) -> bool,
) -> T {
    let started = Instant::now();
    loop {
        let observed = observe().await;
        if wanted(&observed) {
            return observed;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}; last saw {observed:#?}");
        tokio::time::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(250)),
        )
        .await;
    }
}

/// Polls until `holds`.
pub async fn eventually(what: &str, holds: impl AsyncFnMut() -> bool) {
    until(what, holds, |holds| *holds).await;
}
