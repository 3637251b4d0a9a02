//! Following the names that objects give one another, and holding each to what its Account grants.
//!
//! A name that leads nowhere is only a warning, since the cluster may have what the input lacks.

use std::collections::HashMap;
use std::sync::LazyLock;

use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use stallage_api::config::{Account, AccountQuota, TemplateInstance};
use stallage_api::policy::AccountPolicy;
use stallage_api::secrets::{ExternalSecret, SecretStore};
use stallage_api::tenancy::Space;
use stallage_api::webhook::SpaceWebhook;
use stallage_api::{did_you_mean, keys};
use stallage_platform::json::text;
use stallage_tenancy::offline::{name_fault, name_warning};

use super::inventory::{Basis, Inventory};
use super::manifest::Manifest;
use super::report::{Report, Severity};
use crate::capabilities;

/// The ClusterRoles that every cluster with Stallage has.
static STANDARD_ROLES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let registered = capabilities::standard_manifests();
    let own = registered
        .iter()
        .filter(|object| object["kind"] == "ClusterRole")
        .map(|role| text(&role["metadata"]["name"]));
    own.chain(["admin", "edit", "view", "cluster-admin"]).map(str::to_owned).collect()
});

/// A field that names another object.
struct Reference {
    field: String,
    kind: String,
    name: String,
}

pub(super) fn follow(inventory: &Inventory<'_>, report: &mut Report) {
    let mut first: HashMap<_, &Manifest> = HashMap::new();
    for manifest in inventory.manifests.iter().filter(|manifest| manifest.is_valid) {
        if manifest.origin.as_ref().is_some_and(|origin| origin.site.basis == Basis::Imagined) {
            continue;
        }
        for reference in references(manifest) {
            resolve(inventory, manifest, &reference, report);
        }
        hold_to_grants(inventory, manifest, report);

        let name = manifest.text("/metadata/name");
        let group = if manifest.is::<Account>() { "" } else { manifest.api().0 };
        let identity = (group, manifest.kind(), manifest.text("/metadata/namespace"), name);
        let earlier = *first.entry(identity).or_insert(manifest);
        if !name.is_empty() && manifest.origin.is_none() && !std::ptr::eq(earlier, manifest) {
            let (file, line) = (&earlier.file, earlier.outline.line);
            report.add(
                Severity::Warning,
                manifest,
                "metadata.name",
                format_args!("also defined at {file}:{line}: the last one applied wins"),
            );
        }
    }
    check_spaces(inventory, report);
    if let Some(account) = &inventory.assumptions.account
        && inventory.named("Account", account).is_empty()
    {
        let hint = did_you_mean(account, inventory.names("Account"));
        let message = format!("the input has no Account {account}{hint}, so it is taken to have no labels");
        report.add_at(
            if hint.is_empty() { Severity::Note } else { Severity::Warning },
            "--account",
            None,
            message,
        );
    }
}

fn references(manifest: &Manifest) -> Vec<Reference> {
    let mut all = Vec::new();
    let mut refer = |field: String, kind: &str, name: &str| {
        all.extend((!name.is_empty()).then(|| Reference { field, kind: kind.into(), name: name.into() }));
    };
    if manifest.is::<Space>() || manifest.is::<AccountQuota>() {
        refer("spec.account".into(), "Account", manifest.text("/spec/account"));
    } else if manifest.is::<TemplateInstance>() {
        refer("spec.template".into(), "Template", manifest.text("/spec/template"));
    } else if let Some(namespace) = manifest.typed::<Namespace>() {
        let account = namespace.labels().get(keys::ACCOUNT).map_or("", String::as_str);
        refer(format!("metadata.labels[{}]", keys::ACCOUNT), "Account", account);
    } else if let Some(policy) = manifest.typed::<AccountPolicy>() {
        for (index, account) in policy.spec.accounts.iter().enumerate() {
            refer(format!("spec.accounts[{index}]"), "Account", account);
        }
    } else if let Some(Account { spec, .. }) = manifest.typed() {
        refer("spec.space.clusterRole".into(), "ClusterRole", spec.space.member_role().unwrap_or_default());
        for (index, binding) in spec.role_bindings.iter().enumerate() {
            refer(format!("spec.roleBindings[{index}].clusterRole"), "ClusterRole", &binding.cluster_role);
        }
        for (index, entry) in spec.space.template_instances.iter().enumerate() {
            refer(
                format!("spec.space.templateInstances[{index}].spec.template"),
                "Template",
                &entry.spec.template,
            );
        }
        for (index, grant) in spec.secrets.stores.iter().enumerate() {
            refer(format!("spec.secrets.stores[{index}].name"), "ClusterSecretStore", &grant.name);
        }
    } else if manifest.is::<ExternalSecret>() {
        let spec = &manifest.object["spec"];
        let mut stores = vec![("spec.secretStoreRef".to_owned(), &spec["secretStoreRef"])];
        for list in ["data", "dataFrom"] {
            for (index, entry) in spec[list].as_array().into_iter().flatten().enumerate() {
                stores.push((
                    format!("spec.{list}[{index}].sourceRef.storeRef"),
                    &entry["sourceRef"]["storeRef"],
                ));
            }
        }
        for (field, store) in stores {
            let kind = store["kind"].as_str().unwrap_or("SecretStore");
            refer(format!("{field}.name"), kind, store["name"].as_str().unwrap_or_default());
        }
    }
    all
}

fn resolve(inventory: &Inventory<'_>, manifest: &Manifest, reference: &Reference, report: &mut Report) {
    let Reference { field, kind, name } = reference;
    let standard = if kind == "ClusterRole" { &STANDARD_ROLES[..] } else { &[] };
    let in_reach = |found: &&Manifest| {
        kind != "SecretStore" || inventory.namespace_of(found) == inventory.namespace_of(manifest)
    };
    if inventory.named(kind, name).iter().any(in_reach) || standard.contains(name) {
        return;
    }
    let mut hint = did_you_mean(
        name,
        inventory.names(kind).filter(|other| other != name).chain(standard.iter().map(String::as_str)),
    );
    if kind == "SecretStore" && !inventory.named("ClusterSecretStore", name).is_empty() {
        hint = " (did you mean to add kind: ClusterSecretStore?)".into();
    }
    let place = if kind == "SecretStore" { " in this namespace" } else { "" };
    let message = format!("the input has no {kind} {name}{place}{hint}: it must exist in the cluster");
    report.add(Severity::Warning, manifest, field, message);
}

fn hold_to_grants(inventory: &Inventory<'_>, manifest: &Manifest, report: &mut Report) {
    let is_webhook = manifest.is::<SpaceWebhook>();
    if !(is_webhook || manifest.is::<ExternalSecret>() || manifest.is::<SecretStore>()) {
        return;
    }
    let site = inventory.site_of(manifest);
    let owner = match site.account_name().map(|name| inventory.account(name)) {
        // What it grants is unknown.
        Some(None) => return,
        owner => owner.flatten().map(|owner| &**owner),
    };
    let objection = if is_webhook {
        stallage_webhooks::offline::objection(&manifest.object, owner)
    } else {
        let store =
            |name: &str| inventory.named("ClusterSecretStore", name).last().map(|store| &store.object);
        let grants = || stallage_secrets::offline::Grants::of(inventory.accounts()).into();
        owner
            .and_then(|owner| stallage_secrets::offline::objection(&manifest.object, owner, grants(), &store))
    };
    if let Some(why) = objection {
        // The fence starts with the field that it objects to.
        let (field, why) =
            why.split_once(": ").filter(|(field, _)| field.starts_with("spec.")).unwrap_or(("", &why));
        report.add(Severity::Error, manifest, field, format_args!("{why}{}", site.proviso()));
    }
}

fn check_spaces(inventory: &Inventory<'_>, report: &mut Report) {
    for (manifest, space) in inventory.all::<Space>() {
        let (site, preview) = inventory.preview_space(manifest, &space);
        if let Some(fault) = preview.fault {
            report.add(Severity::Error, manifest, &fault.field, fault.message);
        }
        if let Some(why) = name_warning(&site.namespace) {
            report.add(Severity::Warning, manifest, "metadata.name", why);
        }
        if let Some(owner) = site.account_name().and_then(|name| inventory.account(name)) {
            if let Some(why) = name_fault(&site.namespace, owner, inventory.accounts()) {
                report.add(Severity::Error, manifest, "metadata.name", why);
            }
            preview
                .warnings
                .iter()
                .for_each(|warning| report.add(Severity::Warning, manifest, "metadata", warning));
        }
    }
    for (manifest, account) in inventory.all::<Account>() {
        let Some(limit) = account.spec.space.limit.and_then(|limit| usize::try_from(limit).ok()) else {
            continue;
        };
        let count = inventory.spaces_of(&account.name_any()).len();
        if count > limit {
            let message = format!(
                "the input has {count} Spaces of this Account, and the limit is {limit}: raise it, or remove some"
            );
            report.add(Severity::Error, manifest, "spec.space.limit", message);
        }
    }
}
