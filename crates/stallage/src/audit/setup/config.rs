//! `stallage audit config`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use stallage_audit_setup::{self as setup, Log, LogPath, Machine, Receiver, Sinks};

use super::options::{Depth, Destinations, MANIFEST, PolicySource, vet};
use super::plain;
use crate::client;

#[derive(clap::Args)]
#[command(
    after_help = "It starts from what `enable` has set up on this machine, or else from a log file alone.

Examples:
  stallage audit config --for kubeadm
  stallage audit config --for kops --webhook --policy policy.yaml
  stallage audit config --for k3s --webhook-kubeconfig"
)]
pub(crate) struct Options {
    /// The installer
    #[arg(long = "for", value_enum, ignore_case = true)]
    installer: Installer,
    /// Print the webhook's kubeconfig instead
    #[arg(long, conflicts_with_all = ["destinations", "policy_source"])]
    webhook_kubeconfig: bool,
    /// The static pod that `enable` has changed
    #[arg(long, value_name = "FILE", default_value = MANIFEST)]
    manifest: PathBuf,
    #[command(flatten)]
    destinations: Destinations,
    #[command(flatten)]
    policy: PolicySource,
    #[command(flatten)]
    client: client::Connection,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Installer {
    Kubeadm,
    Kops,
    K3s,
    Kind,
}

pub(super) async fn run(options: Options) -> anyhow::Result<()> {
    let installer = match options.installer {
        Installer::Kubeadm => setup::Installer::Kubeadm,
        Installer::Kops => setup::Installer::Kops,
        Installer::K3s => setup::Installer::K3s,
        Installer::Kind => setup::Installer::Kind,
    };
    let receiver = async || Receiver::discover(&options.client.connect().await?).await.map_err(plain);
    let text = if options.webhook_kubeconfig {
        installer.kubeconfig(&receiver().await?)
    } else {
        let wish = options.destinations.wish();
        let file_alone = Sinks { log: Some(Log::at(LogPath::default())), webhook: false };
        let current =
            Machine::sinks_in(&options.manifest).or((wish.webhook != Some(true)).then_some(file_alone));
        let sinks = wish.sinks(current)?;

        let carries_files = installer == setup::Installer::Kops;
        let cluster =
            if options.policy.needs_cluster() { Some(options.client.connect().await?) } else { None };
        let policy = options.policy.read(cluster.as_ref()).await?;
        ensure!(
            carries_files || policy.is_none(),
            "only kops carries the policy in its configuration: leave it out"
        );
        let policy = policy.unwrap_or_else(|| Depth::default().policy());
        vet(&policy)?;
        let receiver = if carries_files && sinks.webhook { Some(receiver().await?) } else { None };
        installer.configuration(&sinks, &policy, receiver.as_ref())?
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
