//! `stallage manifests`.

use std::io::{self, Write};

use crate::{capabilities, installation};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  stallage manifests --namespace stallage-system > stallage.yaml")]
pub(crate) struct Options {
    #[command(flatten)]
    installation: installation::Options,
    /// The ServiceAccount that Stallage runs as
    #[arg(long, default_value = "stallage")]
    service_account: String,
    /// Who syncs ExternalSecrets: builtin, external or off
    #[arg(long, default_value = "builtin", value_name = "MODE")]
    secrets: stallage_secrets::Mode,
    /// Include the audit trail, as `serve --audit-store` registers it
    #[arg(long)]
    audit: bool,
}

pub(crate) fn run(options: Options) -> anyhow::Result<()> {
    let identity =
        format!("system:serviceaccount:{}:{}", options.installation.namespace, options.service_account);
    let mut output = io::stdout().lock();
    for object in
        capabilities::manifests(&options.installation.run_as(identity), options.secrets, options.audit)
    {
        write!(output, "---\n{}", serde_saphyr::to_string(&object)?)?;
    }
    Ok(())
}
