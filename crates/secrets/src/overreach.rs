//! The fence, applied to what is stored already. In the external mode nothing else looks at that again.

use serde_json::Value;
use stallage_api::secrets;
use stallage_platform::AccountRecord;

use crate::fence::Fence;
use crate::keyspace::Keyspace;

/// How an ExternalSecret or a SecretStore in a Space of `account` reaches beyond its grants, if it does.
pub fn overreach(
    object: &Value,
    account: &str,
    record: Option<&AccountRecord>,
    cluster_stores: &[&Value],
) -> Option<String> {
    let (fence, spec) = (Fence::new(Some(account.into()), record), &object["spec"]);
    if object["kind"] == "SecretStore" {
        let provider = secrets::decode("spec.provider", &spec["provider"]).ok()?;
        return fence.check_server(&provider).err().map(|failure| failure.to_string());
    }
    let mut entries = ["data", "dataFrom"].into_iter().filter_map(|field| spec[field].as_array()).flatten();
    entries.find_map(|entry| {
        let own = Some(&entry["sourceRef"]["storeRef"]).filter(|store| store["name"].is_string());
        let reference = own.unwrap_or(&spec["secretStoreRef"]);
        let name = reference["name"].as_str().filter(|_| reference["kind"] == "ClusterSecretStore")?;
        let store = cluster_stores.iter().find(|store| store["metadata"]["name"] == name);
        let keyspace = store.map_or(Keyspace::Plain, |store| Keyspace::of(&store["spec"]["provider"]));
        let keys = match fence.keys(name, keyspace) {
            Ok(keys) => keys,
            Err(failure) => return Some(failure.to_string()),
        };
        match [&entry["remoteRef"], &entry["extract"], entry].into_iter().find_map(|it| it["key"].as_str()) {
            Some(key) => keys.admit(key, "").err().map(|failure| failure.to_string()),
            None => (keys.is_fenced() && entry["find"].is_object()).then(|| {
                format!("a find is not kept within the prefixes granted in ClusterSecretStore {name}")
            }),
        }
    })
}
