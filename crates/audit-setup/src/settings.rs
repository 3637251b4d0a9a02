//! Where events go, and the flags and volumes that this takes.

use std::path::Path;
use std::str::FromStr;

pub(crate) const POLICY_FILE: &str = "policy.yaml";
pub(crate) const WEBHOOK_FILE: &str = "webhook.yaml";
pub(crate) const FILES_VOLUME: &str = "stallage-audit";
pub(crate) const LOG_VOLUME: &str = "stallage-audit-log";
/// A log may lie in a folder of its own below these, but not in them.
const SYSTEM_FOLDERS: &[&str] = &["", "/home", "/root", "/var", "/var/lib"];
/// A log may lie nowhere below these.
const SYSTEM_TREES: &[&str] = &[
    "/bin",
    "/boot",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/proc",
    "/run",
    "/sbin",
    "/sys",
    "/usr",
    "/var/lib/containerd",
    "/var/lib/containers",
    "/var/lib/docker",
    "/var/lib/etcd",
    "/var/lib/kubelet",
    "/var/run",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sinks {
    pub log: Option<Log>,
    pub webhook: bool,
}

/// All three limits are always set, since their defaults differ between releases of Kubernetes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Log {
    pub path: LogPath,
    pub max_megabytes: u32,
    pub max_backups: u32,
    pub max_days: u32,
}

/// A file whose folder can be mounted into kube-apiserver's container, at the same path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogPath(pub(crate) String);

/// A folder of the host, which the container sees at the same path.
pub(crate) struct Volume<'a> {
    pub(crate) name: &'static str,
    pub(crate) path: &'a str,
    pub(crate) read_only: bool,
    pub(crate) path_type: &'static str,
}

impl Sinks {
    /// Names without dashes, and values. The policy and the webhook's kubeconfig are in `folder`.
    pub(crate) fn flags(&self, folder: &str) -> Vec<(&'static str, String)> {
        let mut flags = vec![("audit-policy-file", format!("{folder}/{POLICY_FILE}"))];
        if let Some(log) = &self.log {
            flags.extend([
                ("audit-log-path", log.path.0.clone()),
                ("audit-log-maxsize", log.max_megabytes.to_string()),
                ("audit-log-maxbackup", log.max_backups.to_string()),
                ("audit-log-maxage", log.max_days.to_string()),
            ]);
        }
        if self.webhook {
            flags.extend([
                ("audit-webhook-config-file", format!("{folder}/{WEBHOOK_FILE}")),
                // In the blocking modes every request would wait on Stallage.
                ("audit-webhook-mode", "batch".into()),
                ("audit-webhook-batch-max-wait", "1s".into()),
                // Otherwise a batch has no size limit.
                ("audit-webhook-truncate-enabled", "true".into()),
            ]);
        }
        flags
    }

    pub(crate) fn volumes<'a>(&'a self, folder: &'a str) -> Vec<Volume<'a>> {
        let files =
            Volume { name: FILES_VOLUME, path: folder, read_only: true, path_type: "DirectoryOrCreate" };
        // The folder, not the file: rotation renames.
        let log = self.log.as_ref().map(|log| Volume {
            name: LOG_VOLUME,
            path: log.path.folder(),
            read_only: false,
            path_type: "DirectoryOrCreate",
        });
        [files].into_iter().chain(log).collect()
    }
}

impl Log {
    pub fn at(path: LogPath) -> Self {
        Self { path, max_megabytes: 100, max_backups: 10, max_days: 30 }
    }
}

impl LogPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn folder(&self) -> &str {
        self.0.rsplit_once('/').map_or("", |(folder, _)| folder)
    }
}

impl Default for LogPath {
    fn default() -> Self {
        Self("/var/log/kubernetes/audit/audit.log".into())
    }
}

impl FromStr for LogPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refuse = |cause: &str| Err(format!("{cause}; write a path such as {}", Self::default().0));
        if !text.starts_with('/') || text[1..].split('/').any(|part| matches!(part, "" | "." | "..")) {
            return refuse("it must be the absolute path of a file");
        }
        // The kubelet expands $(NAME) in a command.
        if text.contains(|c: char| c.is_control() || c == '$') {
            return refuse("it may not hold $ or control characters");
        }
        let path = Self(text.to_owned());
        // The folders with a dot in root's home hold its keys.
        if SYSTEM_FOLDERS.contains(&path.folder())
            || SYSTEM_TREES.iter().any(|tree| Path::new(text).starts_with(tree))
            || text.starts_with("/root/.")
        {
            return refuse(
                "its folder is mounted writable into kube-apiserver, so it may not be one of the system's",
            );
        }
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_a_file_in_a_folder_that_is_safe_to_mount() {
        for (path, expected) in [
            ("/var/log/audit.log", "/var/log"),
            ("/etcetera/my logs/a.log", "/etcetera/my logs"),
            ("-", "absolute path"),
            ("/var/log/audit/", "absolute path"),
            ("/var/log/../../etc/a.log", "absolute path"),
            ("/var/log/$(HOME)/a.log", "may not hold $"),
            ("/root/audit/a.log", "/root/audit"),
            ("/audit.log", "the system's"),
            ("/root/a.log", "the system's"),
            ("/root/.ssh/a.log", "the system's"),
            ("/run/a.log", "the system's"),
            ("/var/run/containerd/a.log", "the system's"),
            ("/var/lib/etcd/a.log", "the system's"),
            ("/var/lib/kubelet/pki/a.log", "the system's"),
            ("/etc/kubernetes/manifests/audit.log", "the system's"),
        ] {
            match path.parse::<LogPath>() {
                Ok(parsed) => assert_eq!(parsed.folder(), expected),
                Err(message) => {
                    assert!(!expected.starts_with('/') && message.contains(expected), "{message}");
                }
            }
        }
    }
}
