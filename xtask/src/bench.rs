//! `cargo xtask bench`. Each suite measures Stallage and its baseline in turns, on one control plane.

mod measure;
mod quota;
mod tenancy;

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
}

/// What a suite starts its clusters from.
struct Bench {
    program: PathBuf,
}

impl Bench {
    /// A fresh cluster with one replica.
    fn rig(&self, name: &str) -> Rig {
        let dir = self.program.with_file_name("bench").join(name);
        Rig::start(Setup { program: self.program.clone(), dir, replicas: 1, arguments: Vec::new() })
    }
}

pub(crate) async fn run(options: &Options) -> anyhow::Result<()> {
    let bench = Bench { program: crate::build_stallage()? };
    measure::print_header();
    for suite in if options.suites.is_empty() { Suite::value_variants() } else { &options.suites } {
        match suite {
            Suite::Tenancy => tenancy::run(&bench).await,
            Suite::Quota => quota::run(&bench).await,
        }
    }
    Ok(())
}
