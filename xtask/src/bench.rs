//! `cargo xtask bench`. Each suite measures Stallage and its baseline in turns, on one control plane.

mod availability;
mod console;
mod measure;
mod policy;
mod quota;
mod secrets;
mod templates;
mod tenancy;
mod webhooks;

use std::path::PathBuf;

use clap::ValueEnum;
use stallage_testkit::{Rig, Setup};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The suites to run [default: all]
    suites: Vec<Suite>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    Tenancy,
    Quota,
    Webhooks,
    Availability,
    Policy,
    Console,
    Templates,
    Secrets,
}

/// What a suite starts its clusters from.
struct Bench {
    program: PathBuf,
}

impl Bench {
    /// A fresh cluster with one replica.
    fn rig(&self, name: &str) -> Rig {
        self.rig_of(name, 1)
    }

    fn rig_of(&self, name: &str, replicas: usize) -> Rig {
        let dir = crate::root().join("target/bench").join(name);
        Rig::start(Setup { program: self.program.clone(), dir, replicas, arguments: Vec::new() })
    }
}

pub(crate) async fn run(options: &Options, program: PathBuf) {
    let bench = Bench { program };
    measure::print_header();
    for suite in if options.suites.is_empty() { Suite::value_variants() } else { &options.suites } {
        match suite {
            Suite::Availability => availability::run(&bench).await,
            Suite::Webhooks => webhooks::run(&bench).await,
            Suite::Tenancy => tenancy::run(&bench).await,
            Suite::Quota => quota::run(&bench).await,
            Suite::Console => console::run(&bench).await,
            Suite::Policy => policy::run(&bench).await,
            Suite::Templates => templates::run(&bench).await,
            Suite::Secrets => secrets::run(&bench).await,
        }
    }
}
