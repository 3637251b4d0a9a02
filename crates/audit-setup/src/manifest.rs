//! kube-apiserver's static pod, with auditing and without.

#[cfg(test)]
mod tests;
mod transcribe;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use stallage_platform::json::{items, text};

use crate::Error;
use crate::settings::{FILES_VOLUME, LOG_VOLUME, Log, LogPath, Sinks, WEBHOOK_FILE};
use crate::yaml;

/// Its value changes with the files, which makes the kubelet restart the pod.
const REVISION: &str = "stallage.dev/audit-revision";
/// The flags that Stallage's took the place of, as a JSON list.
const REPLACED: &str = "stallage.dev/audit-replaced-flags";
const ARGUMENT_LISTS: [&str; 2] = ["command", "args"];

#[derive(Clone)]
pub(crate) struct Manifest<'a> {
    source: &'a str,
    pod: Value,
    container: usize,
}

impl<'a> Manifest<'a> {
    pub(crate) fn parse(source: &'a str) -> Result<Self, Error> {
        let pod = yaml::parse(source).map_err(Error::Manifest)?;
        let containers = items(&pod["spec"]["containers"]);
        // No kube-apiserver runs without this flag. Inside a shell's command line, it cannot be found.
        let container = containers.iter().position(|container| flag(container, "etcd-servers").is_some());
        let well_formed = pod["kind"] == "Pod"
            && pod["metadata"].is_object()
            && matches!(pod["metadata"]["annotations"], Value::Null | Value::Object(_));
        match container.filter(|_| well_formed) {
            Some(container) => Ok(Self { source, pod, container }),
            None => Err(Error::Manifest(
                "it is not a Pod that lists kube-apiserver's flags in command or args".into(),
            )),
        }
    }

    pub(crate) fn flag(&self, name: &str) -> Option<&str> {
        flag(self.container(), name)
    }

    /// The pod's namespace and name.
    pub(crate) fn identity(&self) -> (&str, &str) {
        identity(&self.pod)
    }

    pub(crate) fn is_defined_by(&self, other: &str) -> bool {
        yaml::as_the_kubelet_reads(other).is_some_and(|pod| identity(&pod) == self.identity())
    }

    /// Where this machine's server answers, which the kubeconfig's load balancer would hide.
    pub(crate) fn address(&self) -> String {
        let probed = self.container()["livenessProbe"]["httpGet"]["host"].as_str();
        let bound = self.flag("bind-address").filter(|address| !matches!(*address, "0.0.0.0" | "::"));
        authority(probed.or(bound).unwrap_or("127.0.0.1"), self.flag("secure-port").unwrap_or("6443"))
    }

    /// Where a file that the container sees is on the host.
    pub(crate) fn on_host(&self, path: &str) -> PathBuf {
        let through = |mount: &Value| {
            let rest = Path::new(path).strip_prefix(text(&mount["mountPath"])).ok()?;
            let root = Path::new(self.volume(text(&mount["name"]))?["hostPath"]["path"].as_str()?);
            Some((rest.as_os_str().len(), root.components().chain(rest.components()).collect()))
        };
        let innermost = items(&self.container()["volumeMounts"]).iter().filter_map(through).min();
        innermost.map_or_else(|| path.into(), |(_, path)| path)
    }

    pub(crate) fn revision(&self) -> &str {
        text(&self.pod["metadata"]["annotations"][REVISION])
    }

    /// What Stallage has set up, if anything, by an edit or through an installer's configuration.
    pub(crate) fn sinks(&self, folder: &str) -> Option<Sinks> {
        self.volume(FILES_VOLUME)?;
        let log = self.volume(LOG_VOLUME).and(self.flag("audit-log-path")).map(|path| {
            let log = Log::at(LogPath(path.to_owned()));
            let number =
                |name, default| self.flag(name).and_then(|value| value.parse().ok()).unwrap_or(default);
            Log {
                max_megabytes: number("audit-log-maxsize", log.max_megabytes),
                max_backups: number("audit-log-maxbackup", log.max_backups),
                max_days: number("audit-log-maxage", log.max_days),
                ..log
            }
        });
        let webhook = self.flag("audit-webhook-config-file") == Some(&format!("{folder}/{WEBHOOK_FILE}"));
        Some(Sinks { log, webhook })
    }

    pub(crate) fn enabled(
        &self,
        sinks: &Sinks,
        folder: &str,
        revision: &str,
        replace: bool,
    ) -> Result<String, Error> {
        let mut next = self.stripped(folder);
        let flags = sinks.flags(folder);
        let replaced: Vec<String> = flags.iter().flat_map(|(name, _)| next.take_flag(name)).collect();
        let allowed = self.replaced();
        if !replace && replaced.iter().any(|argument| !allowed.contains(argument)) {
            return Err(Error::ForeignFlags(replaced.join(" ")));
        }
        next.add_arguments(flags.iter().map(|(name, value)| format!("--{name}={value}")));
        for volume in sinks.volumes(folder) {
            let mut mount = json!({ "mountPath": volume.path, "name": volume.name });
            if volume.read_only {
                mount["readOnly"] = true.into();
            }
            // Two mounts at one path make the pod invalid, and the kubelet would stop the server for good.
            let mounts = items(&next.container()["volumeMounts"]);
            match mounts.iter().find(|it| Path::new(text(&it["mountPath"])) == Path::new(volume.path)) {
                None => push(&mut next.container_mut()["volumeMounts"], mount),
                Some(it) if next.serves(it, volume.path) && (volume.read_only || it["readOnly"] != true) => {}
                Some(it) => {
                    return Err(Error::Manifest(format!(
                        "volume {} is mounted at {}, but read-only or from another place: choose another folder",
                        it["name"], volume.path
                    )));
                }
            }
            let source = json!({ "path": volume.path, "type": volume.path_type });
            push(&mut next.pod["spec"]["volumes"], json!({ "hostPath": source, "name": volume.name }));
        }
        next.pod["metadata"]["annotations"][REVISION] = revision.into();
        if !replaced.is_empty() {
            next.pod["metadata"]["annotations"][REPLACED] = json!(replaced).to_string().into();
        }
        transcribe::onto(self.source, &self.pod, &next.pod)
    }

    pub(crate) fn disabled(&self, folder: &str) -> Result<String, Error> {
        transcribe::onto(self.source, &self.pod, &self.stripped(folder).pod)
    }

    /// As it was before Stallage changed it.
    fn stripped(&self, folder: &str) -> Self {
        let mut next = self.clone();
        let Some(sinks) = self.sinks(folder) else { return next };
        for (name, _) in sinks.flags(folder) {
            next.take_flag(name);
        }
        next.add_arguments(self.replaced());
        let foreign = |item: &Value| ![FILES_VOLUME, LOG_VOLUME].contains(&text(&item["name"]));
        retain(next.container_mut(), "volumeMounts", foreign);
        retain(&mut next.pod["spec"], "volumes", foreign);
        if let Some(metadata) = next.pod["metadata"].as_object_mut()
            && let Some(Value::Object(annotations)) = metadata.get_mut("annotations")
        {
            annotations.retain(|key, _| key != REVISION && key != REPLACED);
            if annotations.is_empty() {
                metadata.remove("annotations");
            }
        }
        next
    }

    fn replaced(&self) -> Vec<String> {
        serde_json::from_str(text(&self.pod["metadata"]["annotations"][REPLACED])).unwrap_or_default()
    }

    /// Removes every `--name=value` and `--name value`, and returns them in the first form.
    fn take_flag(&mut self, name: &str) -> Vec<String> {
        let mut taken = Vec::new();
        for field in ARGUMENT_LISTS {
            let Some(Value::Array(arguments)) = self.container_mut().get_mut(field) else { continue };
            while let Some((range, value)) = find_flag(arguments, name) {
                taken.insert(0, format!("--{name}={value}"));
                arguments.drain(range);
            }
        }
        taken
    }

    fn add_arguments(&mut self, arguments: impl IntoIterator<Item = String>) {
        let field = if items(&self.container()["args"]).is_empty() { "command" } else { "args" };
        arguments.into_iter().for_each(|argument| push(&mut self.container_mut()[field], argument.into()));
    }

    /// Whether `mount` shows the host's `folder`.
    fn serves(&self, mount: &Value, folder: &str) -> bool {
        let volume = self.volume(text(&mount["name"])).filter(|_| mount["subPath"].is_null());
        volume.is_some_and(|volume| Path::new(text(&volume["hostPath"]["path"])) == Path::new(folder))
    }

    fn volume(&self, name: &str) -> Option<&Value> {
        items(&self.pod["spec"]["volumes"]).iter().find(|volume| volume["name"] == name)
    }

    fn container(&self) -> &Value {
        &self.pod["spec"]["containers"][self.container]
    }

    fn container_mut(&mut self) -> &mut Value {
        &mut self.pod["spec"]["containers"][self.container]
    }
}

pub(crate) fn authority(host: &str, port: &str) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn identity(pod: &Value) -> (&str, &str) {
    (pod["metadata"]["namespace"].as_str().unwrap_or("default"), text(&pod["metadata"]["name"]))
}

fn flag<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    ARGUMENT_LISTS.iter().rev().find_map(|field| Some(find_flag(items(&container[field]), name)?.1))
}

/// The last use of a flag, which is the one that counts.
fn find_flag<'a>(arguments: &'a [Value], name: &str) -> Option<(std::ops::Range<usize>, &'a str)> {
    arguments.iter().enumerate().rev().find_map(|(index, argument)| {
        let rest = text(argument).strip_prefix("--")?.strip_prefix(name)?;
        if let Some(value) = rest.strip_prefix('=') {
            return Some((index..index + 1, value));
        }
        rest.is_empty().then(|| match arguments.get(index + 1).map(text) {
            Some(value) if !value.starts_with("--") => (index..index + 2, value),
            _ => (index..index + 1, "true"),
        })
    })
}

fn push(items: &mut Value, item: Value) {
    match items {
        Value::Array(items) => items.push(item),
        _ => *items = Value::Array(vec![item]),
    }
}

/// Filters a list, and drops its field if that empties it.
fn retain(parent: &mut Value, field: &str, keep: impl Fn(&Value) -> bool) {
    if let Some(parent) = parent.as_object_mut()
        && let Some(Value::Array(items)) = parent.get_mut(field)
    {
        items.retain(keep);
        if items.is_empty() {
            parent.remove(field);
        }
    }
}
