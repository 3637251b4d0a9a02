//! Webhook configurations that call Stallage.

use kube::Resource;
use serde_json::{Value, json};
use stallage_api::keys;
use stallage_serving::admission::{Endpoint, VALIDATE};

use super::{Address, Installation, probe};

/// One fail-closed webhook for some resources in some Accounts' namespaces.
#[derive(Clone, Debug)]
pub struct Webhook {
    pub name: String,
    pub accounts: Vec<String>,
    /// `rules` entries without `apiVersions` and `scope`.
    pub rules: Vec<Value>,
    /// CEL that is true of the requests that Stallage needs to see.
    pub condition: Option<String>,
}

impl Installation {
    /// A configuration that has objects of Stallage's own kind `K` validated.
    pub fn validation_of<K: Resource<DynamicType = ()>>(&self) -> Value {
        let (group, plural) = (K::group(&()), K::plural(&()));
        let mut webhook = self.webhook(&group, VALIDATE);
        webhook["rules"] = json!([{
            "apiGroups": [group], "apiVersions": ["*"], "resources": [plural], "operations": ["CREATE", "UPDATE"],
        }]);
        // Labels and finalizers can change while Stallage is down, and on objects older than a rule.
        let expression = "oldObject == null || object.metadata.generation != oldObject.metadata.generation";
        webhook["matchConditions"] = json!([{ "name": "content-changes", "expression": expression }]);
        configuration(&format!("stallage-{plural}"), &[webhook])
    }

    /// A configuration of `webhooks` that call `endpoint`, with a last one by which to probe it.
    pub fn webhooks(&self, name: &str, endpoint: Endpoint, webhooks: Vec<Webhook>) -> Value {
        let entry = |Webhook { name, accounts, mut rules, condition }| {
            for rule in &mut rules {
                (rule["apiVersions"], rule["scope"]) = (json!(["*"]), json!("Namespaced"));
            }
            let condition =
                condition.map(|expression| json!({ "name": "relevant", "expression": expression }));
            let mut webhook = self.webhook(&name, endpoint);
            webhook["rules"] = rules.into();
            webhook["namespaceSelector"] = json!({ "matchExpressions": [{ "key": keys::ACCOUNT, "operator": "In", "values": accounts }] });
            webhook["matchConditions"] =
                std::iter::once(self.unreserved_expression()).chain(condition).collect();
            webhook
        };
        let mut entries: Vec<Value> = webhooks.into_iter().map(entry).collect();
        entries.push(probe::sentinel_webhook(self, self.webhook("probe.stallage.dev", endpoint), &entries));
        self.stamp(configuration(name, &entries))
    }

    fn webhook(&self, name: &str, endpoint: Endpoint) -> Value {
        let path = format!("/{}", endpoint.name);
        let client = match &self.address {
            // kube-apiserver calls itself, and then Stallage with the front proxy's certificate.
            _ if endpoint.authenticated && !self.direct_reviews => {
                let path = stallage_serving::reviews_path(endpoint);
                json!({ "service": { "namespace": "default", "name": "kubernetes", "path": path } })
            }
            Address::Service(name) => {
                json!({ "service": { "namespace": self.namespace, "name": name, "path": path } })
            }
            Address::External { host, port } => json!({ "url": format!("https://{host}:{port}{path}") }),
        };
        json!({
            "name": name,
            "clientConfig": client,
            "admissionReviewVersions": ["v1"],
            "sideEffects": if endpoint.authenticated { "NoneOnDryRun" } else { "None" },
            "failurePolicy": "Fail",
            "timeoutSeconds": 10,
        })
    }
}

fn configuration(name: &str, webhooks: &[Value]) -> Value {
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": { "name": name },
        "webhooks": webhooks,
    })
}

/// The parts of `object` that connect to Stallage's port, and so need its CA as their `caBundle`.
pub(super) fn trust_slots(object: &mut Value) -> Vec<&mut Value> {
    if object["kind"] == "APIService" {
        return vec![&mut object["spec"]];
    }
    let webhooks = object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten();
    webhooks
        .map(|webhook| &mut webhook["clientConfig"])
        .filter(|client| client["service"]["name"] != "kubernetes")
        .collect()
}
