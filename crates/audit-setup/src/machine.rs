//! Switching auditing on and off on one control-plane machine.

mod change;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use stallage_platform::Cluster;

use self::change::Change;
use crate::host::Host;
use crate::manifest::Manifest;
use crate::plan::{Files, Wish};
use crate::server::{Proof, Server};
use crate::{Error, Receiver, Sinks, check};

/// Is told each step, in a line or a few.
pub type Progress = fn(&str);

pub struct Machine {
    host: Host,
    pod_logs: PathBuf,
    timeout: Duration,
    dry_run: bool,
    say: Progress,
    /// A dry run for a log file needs no server, so a lack of credentials counts only when it is felt.
    server: Result<Server, String>,
    _lock: Option<File>,
}

impl Machine {
    /// `timeout` is how long each server has to become ready. A dry run only shows the diff.
    pub fn open(
        manifest: &Path,
        pod_logs: &Path,
        timeout: Duration,
        dry_run: bool,
        say: Progress,
    ) -> Result<Self, Error> {
        let host = Host::at(manifest)?;
        let lock = if dry_run { None } else { Some(host.lock()?) };
        let server = Err("there are no credentials".into());
        Ok(Self { host, pod_logs: pod_logs.to_owned(), timeout, dry_run, say, server, _lock: lock })
    }

    /// What Stallage has set up in this manifest, if anything, and the policy that is in place for it.
    pub fn set_up_in(manifest: &Path) -> Result<Option<(Sinks, Option<String>)>, Error> {
        let host = Host::at(manifest)?;
        let files = host.read()?;
        let sinks = Manifest::parse(&files.manifest)?.sinks(&host.folder);
        Ok(sinks.map(|sinks| (sinks, files.policy)))
    }

    /// kubeadm's kubeconfig for the administrator, if there is one.
    pub fn admin_kubeconfig(&self) -> Option<PathBuf> {
        Some(self.host.root.join("admin.conf")).filter(|path| path.exists())
    }

    /// Uses these credentials, but for this machine's own server.
    pub fn connect(&mut self, config: Result<kube::Config, String>) -> Result<(), Error> {
        let address = Manifest::parse(&self.host.read()?.manifest)?.address();
        self.server =
            config.and_then(|config| Server::at(&address, config).map_err(|error| error.to_string()));
        Ok(())
    }

    pub fn cluster(&self) -> Result<&Cluster, Error> {
        Ok(&self.server()?.0)
    }

    /// Brings an interrupted run to its end, if there is one. It comes before [`Self::enable`].
    pub async fn resume(&self) -> Result<(), Error> {
        let Some(change) = self.host.journal::<Change>()? else { return Ok(()) };
        if self.dry_run {
            (self.say)("note: an earlier run was interrupted, and would be finished first");
            return Ok(());
        }
        (self.say)("finishing a run that was interrupted");
        self.refuse_stray_copies()?;
        change.carry_out(self).await
    }

    /// Puts back what an interrupted run found.
    pub async fn undo(&self) -> Result<(), Error> {
        let change = self.host.journal::<Change>()?.ok_or(Error::NothingToUndo)?;
        self.show(&self.host.read()?, &change.before);
        if !self.dry_run {
            change.roll_back(self).await?;
            (self.say)("the interrupted run is undone, and kube-apiserver is ready");
        }
        Ok(())
    }

    /// Returns whether anything changed.
    pub async fn enable(&self, wish: &Wish) -> Result<bool, Error> {
        self.refuse_stray_copies()?;
        let before = self.host.read()?;
        let manifest = Manifest::parse(&before.manifest)?;
        let sinks = wish.sinks(manifest.sinks(&self.host.folder))?;
        if let Some(log) = &sinks.log {
            self.host.refuse_unfit(&log.path)?;
        }
        let webhook = if sinks.webhook { Some(self.webhook(&manifest).await?) } else { None };
        let kubeconfig = webhook
            .as_ref()
            .map(|(to, [certificate, key])| to.kubeconfig(certificate.as_ref(), key.as_ref()));
        let after = before.enabled(wish, &sinks, kubeconfig, &self.host.folder)?;

        let report = check(after.policy.as_deref().unwrap_or_default());
        let findings: Vec<String> = report.findings.iter().map(ToString::to_string).collect();
        let policy = report.policy.ok_or_else(|| Error::Policy(findings.join("\n")))?;
        findings.iter().for_each(|warning| (self.say)(warning));
        if !self.show(&before, &after) || self.dry_run {
            return Ok(false);
        }

        // Without a healthy server to go back to, a failure would say nothing about the change.
        let running = self.server()?.observe().await.map_err(Error::NotReady)?;
        if let Some((receiver, [certificate, key])) = &webhook {
            receiver.rehearse(&manifest.on_host(certificate), &manifest.on_host(key)).await?;
        }
        let probe = self.server()?.choose_probe(&policy).await?;
        let proof = Proof { probe, receiver: webhook.map(|(receiver, _)| receiver.address) };
        Change::begin(self, before, after, Some(running.started()), proof).await?.carry_out(self).await?;
        Ok(true)
    }

    /// Works while the server is down too, since auditing may be why. Returns whether anything changed.
    pub async fn disable(&self) -> Result<bool, Error> {
        self.refuse_stray_copies()?;
        match self.host.journal::<Change>()? {
            Some(change) if change.enables(self) && !self.dry_run => change.roll_back(self).await?,
            _ => self.resume().await?,
        }
        let before = self.host.read()?;
        let after = before.disabled(&self.host.folder)?;
        if !self.show(&before, &after) || self.dry_run {
            return Ok(false);
        }
        let running = self.server()?.observe().await.ok().map(|metrics| metrics.started());
        if running.is_none() {
            self.server()?.refuse_bad_credentials().await?;
        }
        Change::begin(self, before, after, running, Proof::default()).await?.carry_out(self).await?;
        Ok(true)
    }

    /// The receiver, and the container's paths of the certificate and key to show it.
    async fn webhook<'a>(&self, manifest: &'a Manifest<'_>) -> Result<(Receiver, [&'a str; 2]), Error> {
        let identity = manifest.flag("proxy-client-cert-file").zip(manifest.flag("proxy-client-key-file"));
        let identity = identity.ok_or_else(|| {
            Error::Webhook(
                "kube-apiserver needs --proxy-client-cert-file and its key, by which Stallage knows it"
                    .into(),
            )
        })?;
        let cluster = self.cluster().map_err(|error| Error::Webhook(error.to_string()))?;
        Ok((Receiver::discover(cluster).await?, identity.into()))
    }

    /// Prints the diff, and returns whether there is one.
    fn show(&self, before: &Files, after: &Files) -> bool {
        let diff = before.diff(after, &self.host.paths().map(|path| path.display().to_string()));
        (self.say)(if diff.is_empty() { "nothing to change" } else { diff.trim_end() });
        !diff.is_empty()
    }

    fn refuse_stray_copies(&self) -> Result<(), Error> {
        self.host.refuse_stray_copies(&Manifest::parse(&self.host.read()?.manifest)?)
    }

    fn server(&self) -> Result<&Server, Error> {
        self.server.as_ref().map_err(|cause| Error::Credentials(cause.clone()))
    }
}
