//! `stallage dev`: a real control plane on loopback, with Stallage in it.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use stallage_sandbox::{DEFAULT_KUBERNETES_VERSION, Programs, Replica, ReplicaPorts, Sandbox, Storage};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::{demo, signals};

const GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(
    after_help = "Kubernetes' programs are taken from the folder in K8S_BIN, or else installed once into a cache."
)]
pub(crate) struct Options {
    /// Where the cluster is kept. The same folder resumes it
    #[arg(long, default_value = ".stallage")]
    dir: PathBuf,
    /// The release of Kubernetes to run
    #[arg(long, default_value = DEFAULT_KUBERNETES_VERSION)]
    kubernetes_version: String,
    /// Load a few teams with their Spaces and workloads, to try `status` and `ui` on
    #[arg(long)]
    demo: bool,
}

pub(crate) async fn run(options: Options) -> anyhow::Result<()> {
    let interrupted = signals::interruption()?;
    let hints = if options.demo { demo::HINTS } else { "" };
    // Whatever has started by the time of an interruption dies with this process.
    let Some(started) = interrupted.run_until_cancelled(spawn_blocking(move || start(&options))).await else {
        return Ok(());
    };
    let (sandbox, mut stallage) = started??;
    // The cluster is of use even if nobody reads this.
    io::stdout().write_all((welcome(&sandbox, &stallage) + hints).as_bytes()).ok();

    while interrupted.run_until_cancelled(sleep(Duration::from_millis(500))).await.is_some() {
        sandbox.check()?;
        stallage.process.check()?;
    }
    stallage.process.terminate(GRACE);
    Ok(())
}

fn start(options: &Options) -> anyhow::Result<(Sandbox, Replica)> {
    let programs = Programs::find(&options.kubernetes_version)?;
    eprintln!("starting Kubernetes in {}", options.dir.display());
    let sandbox = Sandbox::start(programs, &options.dir, Storage::Durable)?;
    let program = std::env::current_exe().context("cannot find Stallage's own program")?;
    let (ports, log) = (ReplicaPorts::free()?, sandbox.dir().join("log/stallage.log"));
    let (kubeconfig, flags) = (sandbox.enrol_stallage()?, sandbox.serve_flags());
    let mut stallage = Replica::spawn(&program, &kubeconfig, ports, ports.tls, &flags, log)?;
    stallage.wait_until_ready()?;
    if options.demo {
        demo::load(&sandbox);
    }
    Ok((sandbox, stallage))
}

fn welcome(sandbox: &Sandbox, stallage: &Replica) -> String {
    let quoted = |path: &Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
    let kubeconfig = quoted(&sandbox.kubeconfig());
    let programs = quoted(sandbox.programs().kubectl().parent().unwrap_or(sandbox.dir()));
    let (logs, metrics) = (sandbox.dir().join("log"), stallage.ports.metrics);
    format!(
        "ready: Stallage is serving. In another terminal, try:

  export KUBECONFIG={kubeconfig} PATH={programs}:\"$PATH\"
  kubectl apply -f - <<< '{{\"apiVersion\": \"tenancy.kiosk.sh/v1alpha1\", \"kind\": \"Space\", \"metadata\": {{\"name\": \"hello\"}}}}'
  kubectl get spaces
  kubectl explain account.spec

The README goes on from here. There is no kubelet, so pods stay Pending.
Logs are in {}, and metrics at http://127.0.0.1:{metrics}/metrics. Ctrl-C stops everything.
",
        logs.display()
    )
}
