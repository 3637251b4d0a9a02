//! `stallage uninstall`.

use anyhow::{Context, bail};
use serde_json::Value;
use stallage_platform::install::MANAGED;
use stallage_platform::json::text;
use stallage_platform::{Cluster, path};

use crate::client::{self, items};
use crate::installation::{DEFAULT_NAMESPACE, dns_label};
use crate::steps::{Plan, Step};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
const FLOW_CONTROL: &str = "/apis/flowcontrol.apiserver.k8s.io/v1";
/// How often to look again for what a replica has put back.
const ROUNDS: usize = 5;

#[derive(clap::Args)]
#[command(after_help = "CRDs, Accounts, namespaces, roles, bindings and workloads all stay. \
    `helm uninstall` runs this by itself.\n\nExample:\n  stallage uninstall --dry-run")]
pub(crate) struct Options {
    /// Only show what would be removed
    #[arg(long)]
    dry_run: bool,
    /// Stallage's own namespace [default: where its APIService points, else stallage-system]
    #[arg(long, short, value_parser = dns_label)]
    namespace: Option<String>,
    #[command(flatten)]
    client: client::Options,
}

pub(crate) async fn run(Options { dry_run, namespace, client }: Options) -> anyhow::Result<()> {
    let cluster = client.connect().await?;
    let services = registered(&cluster, path::API_SERVICES).await?;
    let discovered =
        services.first().map(|service| text(&service["spec"]["service"]["namespace"]).to_owned());
    if let (Some(named), Some(found)) = (&namespace, &discovered)
        && named != found
    {
        bail!("Stallage's APIService points to namespace {found}: correct -n, or leave it out");
    }
    let namespace = namespace.or(discovered).unwrap_or_else(|| DEFAULT_NAMESPACE.into());

    let mut done = Plan::default();
    if !dry_run {
        stallage_platform::retire(&cluster, &namespace)
            .await
            .context("cannot stop Stallage's controllers")?;
    }
    for round in 1.. {
        let plan = plan(&cluster, &namespace).await?;
        plan.carry_out(&cluster, dry_run, client.output).await?;
        let finished = dry_run || plan.steps.is_empty();
        done.steps.extend(plan.steps);
        if finished {
            break;
        } else if round == ROUNDS {
            bail!(
                "a replica keeps registering again: stop Stallage, or name its namespace with -n, and run this again"
            );
        }
        // A leader on a busy machine may take a little longer to stand down.
        tokio::time::sleep(std::time::Duration::from_secs(round as u64)).await;
    }
    if !done.steps.is_empty() {
        done.notes.push("without Stallage, quotas, limits, policies and suspensions are not enforced; access stays as it is".into());
        done.notes.push(
            "Secrets stay as they are, and ExternalSecrets are no longer fenced or synced by Stallage".into(),
        );
        done.notes.push("stop any replica that still runs: one that starts again registers again".into());
    }
    done.conclude(client.output)
}

/// The APIServices go first, since a dead one keeps every namespace from being deleted.
async fn plan(cluster: &Cluster, namespace: &str) -> anyhow::Result<Plan> {
    let mut plan = Plan::default();
    for (kind, collection) in [
        ("APIService", path::API_SERVICES.to_owned()),
        ("MutatingWebhookConfiguration", format!("{ADMISSION}/mutatingwebhookconfigurations")),
        ("ValidatingWebhookConfiguration", format!("{ADMISSION}/validatingwebhookconfigurations")),
        ("ValidatingAdmissionPolicyBinding", format!("{ADMISSION}/validatingadmissionpolicybindings")),
        ("ValidatingAdmissionPolicy", format!("{ADMISSION}/validatingadmissionpolicies")),
        ("FlowSchema", format!("{FLOW_CONTROL}/flowschemas")),
        ("PriorityLevelConfiguration", format!("{FLOW_CONTROL}/prioritylevelconfigurations")),
        ("Service", path::collection(&"services".into(), "v1", namespace)),
    ] {
        for object in registered(cluster, &collection).await? {
            let name = text(&object["metadata"]["name"]);
            plan.steps.push(Step::delete(
                format!("delete {kind} {name}"),
                path::item(&collection, name),
                &object,
            ));
        }
    }
    Ok(plan)
}

async fn registered(cluster: &Cluster, collection: &str) -> anyhow::Result<Vec<Value>> {
    items(cluster.get(collection).query("labelSelector", MANAGED))
        .await
        .with_context(|| format!("cannot list {collection}"))
}
