//! Development tasks: `cargo xtask --help`.
#![allow(clippy::unwrap_used, reason = "a task that cannot go on stops, as a test does")]

mod bench;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;
use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Measure a release build against plain Kubernetes, in one run
    Bench(bench::Options),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bench(options) => bench::run(&options).await,
    }
}

/// The root of the repository.
fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// Builds the release binary, and returns its path.
fn build_stallage() -> anyhow::Result<PathBuf> {
    let cargo = std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    let mut build = Command::new(cargo);
    // Some build scripts watch these, so passing on this task's own would rebuild them every time.
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        build.env_remove(name);
    }
    let status =
        build.current_dir(root()).args(["build", "--release", "--locked", "--bin", "stallage"]).status()?;
    ensure!(status.success(), "cannot build Stallage");
    // This task is a release build too.
    Ok(std::env::current_exe()?.with_file_name("stallage"))
}
