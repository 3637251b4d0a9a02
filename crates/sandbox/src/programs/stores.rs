//! The secret stores that the tests run against, installed on first use.

use std::env::consts;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::cache::{self, COMPLETE, Cache};
use super::{conda, progress};
use crate::child::Child;
use crate::error::{Error, IoContext};

const VAULT_VERSION: &str = "2.0.1";
const MOTO_VERSION: &str = "5.2.7";

/// The path of `vault`, from conda-forge.
pub fn vault_program() -> Result<PathBuf, Error> {
    cached(&format!("vault-{VAULT_VERSION}"), "vault", |prefix| {
        let mut create = Command::new(conda::installers().first().ok_or(Error::NoConda)?);
        create.args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"]);
        create.arg(prefix).arg(format!("vault=={VAULT_VERSION}"));
        Ok(vec![create])
    })
}

/// The path of `moto_server`, which stands in for AWS, from PyPI.
pub fn moto_program() -> Result<PathBuf, Error> {
    cached(&format!("moto-{MOTO_VERSION}"), "moto_server", |prefix| {
        let (mut create, mut install) = (Command::new("python3"), Command::new(prefix.join("bin/pip")));
        create.args(["-m", "venv"]).arg(prefix);
        install.args([
            "install",
            "--no-compile",
            &format!("moto[ssm]=={MOTO_VERSION}"),
            "flask",
            "flask-cors",
        ]);
        Ok(vec![create, install])
    })
}

fn cached(
    package: &str,
    program: &str,
    steps: impl FnOnce(&Path) -> Result<Vec<Command>, Error>,
) -> Result<PathBuf, Error> {
    let cache = Cache::of_user()?;
    let prefix = cache.root.join(format!("{package}-{}-{}", consts::OS, consts::ARCH));
    let (program, marker) = (prefix.join("bin").join(program), prefix.join(COMPLETE));
    let _lock = cache.lock()?;
    if !(marker.exists() && program.exists()) {
        let _spinner = progress::spinner(format!("Installing {package} (first run only)"));
        cache::clear(&prefix)?;
        for step in steps(&prefix)? {
            Child::spawn(step, &cache.root.join("install.log"))?.finish()?;
        }
        fs::write(&marker, "").cannot("write", &marker)?;
    }
    Ok(program)
}
