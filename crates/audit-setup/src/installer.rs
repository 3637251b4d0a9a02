//! Auditing in the terms of each installer, which rewrites the manifest at every upgrade.

use std::path::Path;

use serde_json::json;

use crate::settings::{POLICY_FILE, WEBHOOK_FILE};
use crate::{Error, Receiver, Sinks};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Installer {
    Kubeadm,
    Kops,
    K3s,
    Kind,
}

impl Installer {
    /// YAML, with comments that say where it goes. Only kops carries the files in it, so only kops needs them.
    pub fn configuration(
        self,
        sinks: &Sinks,
        policy: &str,
        receiver: Option<&Receiver>,
    ) -> Result<String, Error> {
        let destination = match (&sinks.log, sinks.webhook) {
            (Some(log), false) => format!("{}; --webhook adds Stallage", log.path.as_str()),
            (Some(log), true) => format!("Stallage and {}", log.path.as_str()),
            (None, _) => "Stallage".into(),
        };
        let body = match self {
            Self::Kubeadm => self.kubeadm(sinks),
            Self::Kops => self.kops(sinks, policy, receiver),
            Self::K3s => self.k3s(sinks),
            Self::Kind if sinks.webhook => {
                return Err(Error::Installer(
                    "kind's configuration is read before Stallage exists: create the cluster with the log alone, \
                     install Stallage, then run `stallage audit rollout --webhook`",
                ));
            }
            Self::Kind => self.kind(sinks),
        };
        Ok(format!("# Audit events go to {destination}.\n{body}"))
    }

    /// The webhook's kubeconfig, with the front-proxy certificate where this installer keeps it.
    pub fn kubeconfig(self, receiver: &Receiver) -> String {
        let stem = Path::new(match self {
            Self::Kubeadm | Self::Kind => "/etc/kubernetes/pki/front-proxy-client",
            Self::Kops => "/srv/kubernetes/kube-apiserver/apiserver-aggregator",
            Self::K3s => "/var/lib/rancher/k3s/server/tls/client-auth-proxy",
        });
        receiver.kubeconfig(&stem.with_extension("crt"), &stem.with_extension("key"))
    }

    fn folder(self) -> &'static str {
        match self {
            Self::Kubeadm | Self::Kind => "/etc/kubernetes/stallage/audit",
            Self::Kops => "/etc/kubernetes/audit",
            Self::K3s => "/var/lib/rancher/k3s/server/audit",
        }
    }

    fn kubeadm(self, sinks: &Sinks) -> String {
        let folder = self.folder();
        let flags = lines(sinks.flags(folder), |(name, value)| {
            format!("  - name: {name}\n    value: {}", json!(value))
        });
        format!(
            "\
# Merge this into ClusterConfiguration: kubectl -n kube-system edit configmap kubeadm-config
# That changes no node. `stallage audit enable` or `rollout` puts the files in {folder};
# copy that folder to a new control-plane machine before it joins.
# In v1beta3 (before Kubernetes 1.31), write extraArgs as a map from name to value.
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
apiServer:
  extraArgs:
{flags}  extraVolumes:
{}",
            indented(&self.extra_volumes(sinks), 2)
        )
    }

    fn kind(self, sinks: &Sinks) -> String {
        let folder = self.folder();
        let flags = lines(sinks.flags(folder), |(name, value)| format!("        {name}: {}", json!(value)));
        format!(
            "\
# First: mkdir audit && stallage audit policy > audit/{POLICY_FILE}
# Then:  kind create cluster --config THIS_FILE
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
- role: control-plane
  extraMounts:
  - hostPath: ./audit
    containerPath: {folder}
  kubeadmConfigPatches:
  - |
    kind: ClusterConfiguration
    apiServer:
      extraArgs:
{flags}      extraVolumes:
{}",
            indented(&self.extra_volumes(sinks), 6)
        )
    }

    fn k3s(self, sinks: &Sinks) -> String {
        let folder = self.folder();
        let webhook = if sinks.webhook {
            format!("#   stallage audit config --for k3s --webhook-kubeconfig > {folder}/{WEBHOOK_FILE}\n")
        } else {
            String::new()
        };
        let flags =
            lines(sinks.flags(folder), |(name, value)| format!("- {}", json!(format!("{name}={value}"))));
        format!(
            "\
# On each server in turn, first:
#   mkdir -p {folder}
#   stallage audit policy > {folder}/{POLICY_FILE}
{webhook}# Then merge this into /etc/rancher/k3s/config.yaml, and restart k3s.
kube-apiserver-arg:
{flags}"
        )
    }

    fn kops(self, sinks: &Sinks, policy: &str, receiver: Option<&Receiver>) -> String {
        let folder = self.folder();
        let fields = sinks.flags(folder).into_iter().filter_map(|(name, value)| {
            let quoted = json!(value).to_string();
            Some(match name {
                "audit-policy-file" => ("auditPolicyFile", quoted),
                "audit-log-path" => ("auditLogPath", quoted),
                "audit-log-maxsize" => ("auditLogMaxSize", value),
                "audit-log-maxbackup" => ("auditLogMaxBackups", value),
                "audit-log-maxage" => ("auditLogMaxAge", value),
                "audit-webhook-config-file" => ("auditWebhookConfigFile", quoted),
                "audit-webhook-mode" => ("auditWebhookMode", quoted),
                "audit-webhook-batch-max-wait" => ("auditWebhookBatchMaxWait", quoted),
                // kops has no field for truncation.
                _ => return None,
            })
        });
        let fields = lines(fields, |(field, value)| format!("    {field}: {value}"));
        // kops mounts the policy's folder, so the kubeconfig lies beside it.
        let webhook = receiver.map(|receiver| (WEBHOOK_FILE, self.kubeconfig(receiver)));
        let assets = lines(
            [(POLICY_FILE, policy.to_owned())].into_iter().chain(webhook),
            |(file, content)| {
                format!(
                    "  - name: audit-{file}\n    path: {folder}/{file}\n    roles: [ControlPlane]\n    content: |2\n{}",
                    indented(&content, 6).trim_end()
                )
            },
        );
        format!(
            "\
# Merge this with `kops edit cluster`. Then:
#   kops update cluster --yes && kops rolling-update cluster --instance-group-roles control-plane --yes
spec:
  kubeAPIServer:
{fields}  fileAssets:
{assets}"
        )
    }

    fn extra_volumes(self, sinks: &Sinks) -> String {
        lines(sinks.volumes(self.folder()), |volume| {
            let path = json!(volume.path);
            format!(
                "- name: {}\n  hostPath: {path}\n  mountPath: {path}\n  readOnly: {}\n  pathType: {}",
                volume.name, volume.read_only, volume.path_type
            )
        })
    }
}

fn lines<T>(items: impl IntoIterator<Item = T>, line: impl Fn(T) -> String) -> String {
    items.into_iter().map(|item| line(item) + "\n").collect()
}

fn indented(text: &str, columns: usize) -> String {
    lines(text.lines(), |line| format!("{:columns$}{line}", ""))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml::parse;
    use crate::{Depth, Log};
    use stallage_platform::json::text;

    #[test]
    fn each_installer_gets_flags_and_mounts_in_its_own_form() {
        let sinks = Sinks { log: Some(Log::at("/logs/a: #b/audit.log".parse().unwrap())), webhook: false };
        let policy = crate::policy(Depth::default());
        let of =
            |installer: Installer| parse(&installer.configuration(&sinks, &policy, None).unwrap()).unwrap();
        let mount = json!({
            "name": "stallage-audit-log", "hostPath": "/logs/a: #b", "mountPath": "/logs/a: #b",
            "readOnly": false, "pathType": "DirectoryOrCreate",
        });

        let kubeadm = &of(Installer::Kubeadm)["apiServer"];
        assert_eq!(kubeadm["extraArgs"][2], json!({ "name": "audit-log-maxsize", "value": "100" }));
        assert_eq!(kubeadm["extraVolumes"][1], mount);

        let node = &of(Installer::Kind)["nodes"][0];
        let patch = &parse(text(&node["kubeadmConfigPatches"][0])).unwrap()["apiServer"];
        assert_eq!(patch["extraArgs"]["audit-log-maxsize"], "100");
        assert_eq!(patch["extraVolumes"], kubeadm["extraVolumes"]);
        assert_eq!(node["extraMounts"][0]["containerPath"], patch["extraVolumes"][0]["hostPath"]);

        assert_eq!(of(Installer::K3s)["kube-apiserver-arg"][1], "audit-log-path=/logs/a: #b/audit.log");

        let kops = &of(Installer::Kops)["spec"];
        assert_eq!(kops["kubeAPIServer"]["auditLogMaxBackups"], 10);
        assert_eq!(kops["fileAssets"][0]["path"], kops["kubeAPIServer"]["auditPolicyFile"]);
        assert_eq!(kops["fileAssets"][0]["content"], policy);
    }
}
