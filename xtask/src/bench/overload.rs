//! `cargo xtask overload`: one Account does its worst to a replica that has little memory, while another creates pods.
//!
//! kube-apiserver shares the processors with the load, so pods are slower beside it with or without Stallage. Each
//! load is therefore also sent to plain namespaces, on a second control plane that has only Stallage's CRDs.

mod cap;
mod loads;
mod scene;

use std::cell::Cell;
use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use futures::{StreamExt, stream};
use tokio::time::sleep;

use self::cap::Cap;
use self::loads::{LOADS, Load};
use self::scene::Scene;
use super::measure::{Samples, timed};

const CAP_MIB: u32 = 128;
const MAX_SLOWDOWN: f64 = 1.5;
const QUIET_SAMPLES: usize = 60;
/// A load that is over sooner is followed by this many in all, which meet its aftermath in the controllers.
const LEAST_SAMPLES: usize = 30;
const PAUSE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cargo xtask overload
  cargo xtask overload --one-by-one policies bindings")]
pub(crate) struct Options {
    /// The loads to send [default: all]
    #[arg(value_parser = LOADS.map(|load| load.name))]
    loads: Vec<String>,
    /// Delete what each load has stored before the next, so that each has the Account's whole limit to itself
    #[arg(long)]
    one_by_one: bool,
}

/// What came of one load in one cluster.
struct Outcome {
    admitted: usize,
    refused: usize,
    /// The other Account's pod creates beside it.
    pods: Samples,
}

pub(crate) async fn run(options: &Options, program: &Path) -> anyhow::Result<()> {
    let cap = Cap::new(CAP_MIB, program)?;
    let (ours, plain) = (Scene::with_stallage(cap.program()).await, Scene::plain(program).await);
    let quiet =
        [time_pods(&ours, QUIET_SAMPLES, || true).await, time_pods(&plain, QUIET_SAMPLES, || true).await];
    println!(
        "A quiet pod create takes {} in a Space, and {} without Stallage.\n",
        quiet[0].describe(),
        quiet[1].describe()
    );
    println!(
        "| Load | Admitted | Refused | Peak, MiB | Pod creates, against quiet | The same in plain namespaces | Ratio |"
    );
    println!("|---|---|---|---|---|---|---|");

    let mut misses = Vec::new();
    for load in LOADS
        .iter()
        .filter(|load| options.loads.is_empty() || options.loads.iter().any(|name| name == load.name))
    {
        let outcomes = [send(&ours, load).await, send(&plain, load).await];
        let [slowdown, anyway] =
            [0, 1].map(|at| outcomes[at].pods.median().div_duration_f64(quiet[at].median()));
        let (ratio, peak) = (slowdown / anyway.max(1.0), peak_mib(&ours)?);
        let Outcome { admitted, refused, .. } = outcomes[0];
        println!(
            "| {} | {admitted} | {refused} | {peak} | {slowdown:.2}× | {anyway:.2}× | {ratio:.2}× |",
            load.what
        );
        misses.extend((ratio > MAX_SLOWDOWN || peak >= CAP_MIB).then_some(load.name));
        if options.one_by_one {
            restart(&ours).await?;
            ours.clear(load).await;
            plain.clear(load).await;
        }
    }
    if !options.one_by_one {
        restart(&ours).await?;
    }
    ensure!(misses.is_empty(), "over {CAP_MIB} MiB or {MAX_SLOWDOWN}×: {}", misses.join(", "));
    Ok(())
}

async fn send(scene: &Scene, load: &Load) -> Outcome {
    let (admitted, refused, is_done) = (Cell::new(0), Cell::new(0), Cell::new(false));
    let flood = async {
        let exchange = async |index| {
            let reply = scene.send((load.request)(index)).await;
            let tally = if reply.is_ok() { &admitted } else { &refused };
            if tally.replace(tally.get() + 1) == 0 && !reply.is_ok() {
                eprintln!("{}: first refusal: {} {:.300}", load.name, reply.code, reply.message());
            }
        };
        // The first request stores what the others refer to.
        exchange(0).await;
        stream::iter(1..load.count).for_each_concurrent(load.clients, &exchange).await;
        is_done.set(true);
    };
    let pods = tokio::join!(flood, time_pods(scene, LEAST_SAMPLES, || is_done.get())).1;
    Outcome { admitted: admitted.get(), refused: refused.get(), pods }
}

async fn time_pods(scene: &Scene, least: usize, is_done: impl Fn() -> bool) -> Samples {
    let mut times = Vec::new();
    while times.len() < least || !is_done() {
        times.push(timed(scene.create_pod()).await);
        sleep(PAUSE).await;
    }
    times.into_iter().collect()
}

/// Starts a new replica beside all that is stored, and gives it time to lead.
async fn restart(scene: &Scene) -> anyhow::Result<()> {
    scene.rig.replica(0).process.terminate(Duration::from_secs(30));
    scene.rig.restart(0);
    scene.rig.leader().await;
    sleep(Duration::from_secs(10)).await;
    scene.create_pod().await;
    let peak = peak_mib(scene)?;
    println!("| A new replica starts and leads | | | {peak} | | | |");
    ensure!(peak < CAP_MIB, "a new replica takes {peak} MiB");
    Ok(())
}

/// The most that the replica has had resident since it started. It fails if the kernel has killed the replica.
fn peak_mib(scene: &Scene) -> anyhow::Result<u32> {
    let mut replica = scene.rig.replica(0);
    replica.process.check()?;
    let status = std::fs::read_to_string(format!("/proc/{}/status", replica.process.pid()))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(peak.unwrap_or_default().parse::<u32>()? >> 10)
}
