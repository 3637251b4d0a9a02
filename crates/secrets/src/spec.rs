//! What a spec may ask for.
//!
//! The fence reads untyped JSON, so that it also holds for External Secrets Operator's wider schema.

use serde_json::Value;
use stallage_api::secrets::{self, ExternalSecretSpec, Provider, SecretStoreSpec, is_token_type};
use stallage_api::{FieldError, keys};
use stallage_platform::json::{items, text};

use crate::failure::Failure;
use crate::fence::Fence;
use crate::keyspace::Keyspace;
use crate::template;

/// The operator's generators that use no identity and no network.
const HARMLESS_GENERATORS: [&str; 4] = ["Password", "UUID", "SSHKey", "Fake"];

pub(crate) fn entries(spec: &Value) -> Vec<(String, &Value)> {
    let of = |name: &'static str| {
        items(&spec[name])
            .iter()
            .enumerate()
            .map(move |(index, entry)| (format!("spec.{name}[{index}]"), entry))
    };
    of("data").chain(of("dataFrom")).collect()
}

/// The reference to the store that `entry` reads.
pub(crate) fn store_of<'a>(spec: &'a Value, entry: &'a Value) -> &'a Value {
    let own = Some(&entry["sourceRef"]["storeRef"]).filter(|store| !text(&store["name"]).is_empty());
    own.unwrap_or(&spec["secretStoreRef"])
}

pub(crate) fn cluster_store(store: &Value) -> Option<&str> {
    (store["kind"] == "ClusterSecretStore").then(|| text(&store["name"]))
}

pub(crate) fn store_key(namespace: &str, store: &Value) -> String {
    cluster_store(store).map_or_else(|| format!("{namespace}/{}", text(&store["name"])), str::to_owned)
}

pub(crate) fn provider(spec: &Value) -> Result<Provider, FieldError> {
    let mut provider = spec["provider"].clone();
    // The operator's CRD fills this in. It only chooses among the operator's libraries.
    if let Some(Value::Object(azure)) = provider.get_mut("azurekv") {
        azure.remove("useAzureSDK");
    }
    secrets::decode("spec.provider", &provider)
}

/// What Stallage does not implement, or cannot make sense of. `namespace` is a SecretStore's.
pub(crate) fn faults(kind: &str, spec: &Value, namespace: Option<&str>) -> Vec<FieldError> {
    let faults = match kind {
        "ExternalSecret" => secrets::decode::<ExternalSecretSpec>("spec", spec)
            .map(|spec| [spec.faults(), template::faults(&spec)].concat()),
        "SecretStore" | "ClusterSecretStore" => {
            secrets::decode::<SecretStoreSpec>("spec", spec).map(|spec| spec.faults(namespace))
        }
        _ => Ok(Vec::new()),
    };
    faults.unwrap_or_else(|fault| vec![fault])
}

pub(crate) fn check_store(spec: &Value, fence: &Fence) -> Result<(), Failure> {
    fence.check_server(&provider(spec).map_err(|fault| Failure::invalid(fault.to_string()))?)
}

/// Holds every entry of an ExternalSecret to the fence. `keyspace` knows the ClusterSecretStores that exist.
pub(crate) fn check_entries(
    spec: &Value,
    fence: &Fence,
    keyspace: &dyn Fn(&str) -> Option<Keyspace>,
    is_last_check: bool,
) -> Result<(), Failure> {
    entries(spec).into_iter().try_for_each(|(field, entry)| {
        let checked = check_generator(&entry["sourceRef"]["generatorRef"]).and_then(|()| {
            cluster_store(store_of(spec, entry))
                .map_or(Ok(()), |store| check_entry(entry, fence, store, keyspace(store), is_last_check))
        });
        checked.map_err(|failure| failure.at(&field))
    })
}

fn check_entry(
    entry: &Value,
    fence: &Fence,
    store: &str,
    keyspace: Option<Keyspace>,
    is_last_check: bool,
) -> Result<(), Failure> {
    let exists = keyspace.is_some();
    let keys = fence.keys(store, keyspace.unwrap_or(Keyspace::Plain))?;
    let only_chance = is_last_check && keys.is_fenced();
    if only_chance && !exists {
        return Err(Failure::invalid(format!(
            "ClusterSecretStore {store} does not exist yet: create it first"
        )));
    }
    // In v1alpha1, an entry of dataFrom is a reference itself.
    for remote in
        [&entry["remoteRef"], &entry["extract"], entry].into_iter().filter(|it| it["key"].is_string())
    {
        keys.admit(text(&remote["key"]), text(&remote["version"]))?;
    }
    if entry["find"].is_object() {
        if only_chance {
            return Err(Failure::invalid(format!(
                "External Secrets Operator would not keep a find within the prefixes granted in \
                     ClusterSecretStore {store}: name each key with data or extract"
            )));
        }
        keys.roots(text(&entry["find"]["path"]))?;
    }
    Ok(())
}

pub(crate) fn check_generator(generator: &Value) -> Result<(), Failure> {
    if generator.is_null() || HARMLESS_GENERATORS.contains(&text(&generator["kind"])) {
        return Ok(());
    }
    Err(Failure::invalid(format!(
        "generatorRef to a {} could act with the operator's identity: a Space may use {}",
        text(&generator["kind"]),
        HARMLESS_GENERATORS.join(", ")
    )))
}

pub(crate) fn check_target(spec: &Value) -> Result<(), Failure> {
    let template = &spec["target"]["template"];
    let why = if !spec["target"]["manifest"].is_null() {
        "spec.target.manifest would write other kinds than Secrets with the operator's rights: leave it out"
            .into()
    } else if is_token_type(text(&template["type"])) {
        "spec.target.template.type: token Secrets are never synced; choose another type".into()
    } else if !template["metadata"]["labels"][keys::PROTECTED].is_null() {
        format!(
            "spec.target.template: protected objects are never synced; remove the label {}",
            keys::PROTECTED
        )
    } else {
        return Ok(());
    };
    Err(Failure::invalid(why))
}
