//! Rendering charts with the real `helm template`.
//!
//! A rendering runs beside the controller and queues its instance when it is done, so a slow chart holds no worker.

mod charts;
mod process;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use stallage_api::config::{HelmChartRepository, HelmSetValue};
use stallage_platform::{Cluster, Queue};
use tokio::sync::{Semaphore, oneshot};
use tokio_util::task::AbortOnDropHandle;

use self::charts::Charts;
use self::process::Workspace;
use crate::discovery::Discovery;
use crate::failure::{Failure, reason};
use crate::yaml;

/// One Account has one of these at a time, and one chart half.
const RENDERINGS_AT_ONCE: usize = 4;
const RENDER_TIMEOUT: Duration = Duration::from_secs(20);
const OLDEST_CAPABILITIES: Duration = Duration::from_secs(5);

/// A chart with its values.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Release {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) chart: HelmChartRepository,
    pub(crate) values: Value,
    pub(crate) set_values: Vec<HelmSetValue>,
}

struct Job {
    release: Release,
    outcome: oneshot::Receiver<Result<Vec<Value>, String>>,
    _task: AbortOnDropHandle<()>,
}

pub(crate) struct Helm {
    renderer: Arc<Renderer>,
    queue: Queue,
    /// By instance.
    jobs: Mutex<HashMap<String, Job>>,
    /// By Account.
    turns: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl Helm {
    pub(crate) fn new(program: PathBuf, cluster: Cluster, discovery: Arc<Discovery>, queue: Queue) -> Self {
        let charts = Charts::new(program.clone(), cluster);
        let renderer = Renderer { program, charts, discovery, slots: Semaphore::new(RENDERINGS_AT_ONCE) };
        Self { renderer: Arc::new(renderer), queue, jobs: Mutex::default(), turns: Mutex::default() }
    }

    /// The manifests of `release`, handed out once. While they are pending, `instance` is sure to be queued.
    pub(crate) fn poll(
        &self,
        instance: &str,
        account: &str,
        release: Release,
    ) -> Poll<Result<Vec<Value>, Failure>> {
        let mut jobs = self.jobs.lock();
        if let Some(job) = jobs.get_mut(instance).filter(|job| job.release == release) {
            let outcome = match job.outcome.try_recv() {
                Err(oneshot::error::TryRecvError::Empty) => return Poll::Pending,
                outcome => outcome.unwrap_or_else(|_| Err("it was interrupted".into())),
            };
            jobs.remove(instance);
            let failure = |cause| Failure::new(reason::HELM, format!("Error during helm template: {cause}"));
            return Poll::Ready(outcome.map_err(failure));
        }
        let (sender, outcome) = oneshot::channel();
        let (renderer, turn, wanted) = (self.renderer.clone(), self.turn_of(account), release.clone());
        let (queue, key) = (self.queue.clone(), instance.to_owned());
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            sender.send(renderer.render(&wanted, &turn).await).ok();
            queue.add(&key);
        }));
        jobs.insert(instance.to_owned(), Job { release, outcome, _task: task });
        Poll::Pending
    }

    pub(crate) fn cancel(&self, instance: &str) {
        self.jobs.lock().remove(instance);
    }

    pub(crate) fn cancel_all(&self) {
        self.jobs.lock().clear();
    }

    fn turn_of(&self, account: &str) -> Arc<Semaphore> {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(account).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Semaphore::new(1)));
        turns.insert(account.to_owned(), Arc::downgrade(&turn));
        turn
    }
}

struct Renderer {
    program: PathBuf,
    charts: Charts,
    discovery: Arc<Discovery>,
    slots: Semaphore,
}

impl Renderer {
    async fn render(&self, release: &Release, turn: &Semaphore) -> Result<Vec<Value>, String> {
        let chart = self.charts.get(&release.chart).await?;
        let _permits = (turn.acquire().await, chart.slots.acquire().await, self.slots.acquire().await);
        let catalog =
            self.discovery.no_older_than(OLDEST_CAPABILITIES).await.map_err(|error| error.to_string())?;

        let workspace = Workspace::new(&self.program)?;
        let values = workspace.write("values.json", &release.values).await?;
        let mut command = workspace.command();
        command.args(["template", "--include-crds", "--skip-tests", "--values"]).arg(values);
        command.arg(format!("--namespace={}", release.namespace));
        command.arg(format!("--kube-version={}", catalog.kubernetes_version));
        command.args(catalog.api_versions().iter().map(|version| format!("--api-versions={version}")));
        command.args(release.set_values.iter().map(|HelmSetValue { name, value, force_string, .. }| {
            format!("--set{}={name}={value}", if *force_string { "-string" } else { "" })
        }));
        command.arg("--").arg(&release.name).arg(&chart.archive);
        let text = process::run(command, RENDER_TIMEOUT).await?;

        let parsed = tokio::task::spawn_blocking(move || yaml::objects(&text)).await;
        let mut manifests = parsed.map_err(|error| error.to_string())??;
        manifests.retain(belongs_to_an_installation);
        Ok(manifests)
    }
}

/// Hooks become ordinary objects. One that is meant for a test, a rollback or a deletion must not.
fn belongs_to_an_installation(manifest: &Value) -> bool {
    let hooks = manifest["metadata"]["annotations"]["helm.sh/hook"].as_str();
    hooks.is_none_or(|hooks| hooks.contains("-install") || hooks.contains("-upgrade"))
}
