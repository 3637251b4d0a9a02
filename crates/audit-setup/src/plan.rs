//! From what a machine has and what is asked, to what it should have.

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::manifest::Manifest;
use crate::settings::{Log, LogPath, Sinks};
use crate::{Depth, Error};

/// What `enable` is asked for. Whatever it leaves open stays as it is.
#[derive(Default)]
pub struct Wish {
    pub policy: Option<String>,
    pub webhook: Option<bool>,
    pub log_path: Option<LogPath>,
    pub no_log: bool,
    pub log_max_megabytes: Option<u32>,
    pub log_max_backups: Option<u32>,
    pub log_max_days: Option<u32>,
    /// Audit flags that are not Stallage's may be replaced.
    pub replace: bool,
}

/// The contents of the three files that auditing depends on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Files {
    pub(crate) manifest: String,
    pub(crate) policy: Option<String>,
    pub(crate) webhook: Option<String>,
}

impl Wish {
    /// With no sink named and none set up, the webhook. Asking for the webhook also gives a log file, unless that is
    /// refused: kube-apiserver drops a batch that it cannot deliver, and the file is then the only copy.
    pub fn sinks(&self, current: Option<Sinks>) -> Result<Sinks, Error> {
        let asks_for_webhook = self.webhook.unwrap_or(current.is_none() && self.log_path.is_none());
        let current = current.unwrap_or(Sinks { log: None, webhook: asks_for_webhook });
        let log = current.log.or_else(|| asks_for_webhook.then(|| Log::at(LogPath::default())));
        let log = match (self.log_path.clone(), log.filter(|_| !self.no_log)) {
            (Some(path), Some(log)) => Some(Log { path, ..log }),
            (path, log) => path.map(Log::at).or(log),
        };
        if log.is_none() && self.log_max_megabytes.or(self.log_max_backups).or(self.log_max_days).is_some() {
            return Err(Error::Log("there is no log to rotate: pass --log-path".into()));
        }
        let log = log.map(|log| Log {
            max_megabytes: self.log_max_megabytes.unwrap_or(log.max_megabytes),
            max_backups: self.log_max_backups.unwrap_or(log.max_backups),
            max_days: self.log_max_days.unwrap_or(log.max_days),
            ..log
        });
        let sinks = Sinks { log, webhook: self.webhook.unwrap_or(current.webhook) };
        if sinks == Sinks::default() { Err(Error::NoSink) } else { Ok(sinks) }
    }
}

impl Files {
    pub(crate) fn enabled(
        &self,
        wish: &Wish,
        sinks: &Sinks,
        webhook: Option<String>,
        folder: &str,
    ) -> Result<Self, Error> {
        let policy = wish.policy.as_ref().or(self.policy.as_ref()).cloned();
        let policy = Some(policy.unwrap_or_else(|| crate::policy(Depth::default())));
        let manifest = Manifest::parse(&self.manifest)?;
        let digest = stallage_platform::install::digest(&json!([policy, webhook]));
        // An unused kubeconfig stays, for the same reason as in `disabled`.
        let webhook = webhook.or_else(|| self.webhook.clone());
        // If a file was edited in place, the server may have loaded that, so an equal digest will not do.
        let edited = (&policy, &webhook) != (&self.policy, &self.webhook);
        let revision = match manifest.revision() {
            current if !current.starts_with(&digest) => digest,
            current if edited => format!("{current}+"),
            current => current.to_owned(),
        };
        Ok(Self { manifest: manifest.enabled(sinks, folder, &revision, wish.replace)?, policy, webhook })
    }

    /// The other files stay: kubeadm's configuration may name them, and a server that lacks one does not start.
    pub(crate) fn disabled(&self, folder: &str) -> Result<Self, Error> {
        Ok(Self { manifest: Manifest::parse(&self.manifest)?.disabled(folder)?, ..self.clone() })
    }

    /// A unified diff. `paths` are those of the manifest, the policy and the webhook's kubeconfig.
    pub(crate) fn diff(&self, next: &Self, paths: &[String; 3]) -> String {
        let pairs = paths.iter().zip(self.contents().into_iter().zip(next.contents()));
        let diffs = pairs.filter(|(_, (old, new))| old != new).map(|(path, (old, new))| {
            let name = |content: Option<&str>| content.map_or("/dev/null", |_| path.as_str());
            let diff = similar::TextDiff::from_lines(old.unwrap_or_default(), new.unwrap_or_default());
            diff.unified_diff().header(name(old), name(new)).to_string()
        });
        diffs.collect()
    }

    pub(crate) fn contents(&self) -> [Option<&str>; 3] {
        [Some(&self.manifest), self.policy.as_deref(), self.webhook.as_deref()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str =
        "kind: Pod\nmetadata:\n  name: a\nspec:\n  containers:\n  - args:\n    - --etcd-servers=a\n";

    #[test]
    fn what_is_not_named_stays() {
        let log = Log { max_days: 7, ..Log::at(LogPath::default()) };
        let both = Sinks { log: Some(log.clone()), webhook: true };
        let to_file = Wish { log_path: Some(LogPath::default()), ..Wish::default() };
        assert!(!to_file.sinks(None).unwrap().webhook);
        assert_eq!(to_file.sinks(Some(both.clone())).unwrap(), both);

        let no_webhook = Wish { webhook: Some(false), ..Wish::default() };
        assert_eq!(no_webhook.sinks(Some(both)).unwrap(), Sinks { log: Some(log), webhook: false });
        assert!(matches!(no_webhook.sinks(None), Err(Error::NoSink)));
    }

    #[test]
    fn the_webhook_comes_with_a_log_file_unless_that_is_refused() {
        let alone = Sinks { log: None, webhook: true };
        let both = Sinks { log: Some(Log::at(LogPath::default())), webhook: true };
        for (webhook, no_log, current, expected) in [
            (None, false, None, &both),
            (Some(true), false, None, &both),
            (Some(true), false, Some(&alone), &both),
            (Some(true), true, None, &alone),
            (None, true, Some(&both), &alone),
            (None, false, Some(&alone), &alone),
        ] {
            let wish = Wish { webhook, no_log, ..Wish::default() };
            assert_eq!(wish.sinks(current.cloned()).unwrap(), *expected, "{webhook:?} {no_log} {current:?}");
        }
    }

    #[test]
    fn files_outlast_their_flags() {
        let (wish, log) = (Wish::default(), Some(Log::at(LogPath::default())));
        let (both, file_alone) = (Sinks { log: log.clone(), webhook: true }, Sinks { log, webhook: false });
        let bare = Files { manifest: POD.into(), policy: None, webhook: None };
        let first = bare.enabled(&wish, &both, Some("kubeconfig".into()), "/audit").unwrap();
        let second = first.enabled(&wish, &file_alone, None, "/audit").unwrap();
        assert_eq!(second.enabled(&wish, &file_alone, None, "/audit").unwrap(), second);
        for files in [second, first.disabled("/audit").unwrap()] {
            assert!(!files.manifest.contains("audit-webhook"), "{}", files.manifest);
            assert_eq!((&files.policy, &files.webhook), (&first.policy, &first.webhook));
        }
    }

    #[test]
    fn the_manifest_changes_whenever_a_file_does_and_only_then() {
        let enable = |files: &Files, policy: Option<&str>| {
            let wish = Wish { policy: policy.map(str::to_owned), ..Wish::default() };
            files.enabled(&wish, &wish.sinks(None).unwrap(), Some("kubeconfig".into()), "/audit").unwrap()
        };
        let first = enable(&Files { manifest: POD.into(), policy: None, webhook: None }, Some("one"));
        assert_eq!(enable(&first, Some("one")), first);
        assert_eq!(enable(&first, None), first);
        assert_ne!(enable(&first, Some("two")).manifest, first.manifest);

        let edited = Files { policy: Some("by hand".into()), ..first.clone() };
        assert_ne!(enable(&edited, None).manifest, first.manifest);
        let repaired = enable(&edited, Some("one"));
        assert_ne!(repaired.manifest, first.manifest);
        assert_eq!(enable(&repaired, Some("one")), repaired);
    }
}
