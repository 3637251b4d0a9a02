//! AWS Secrets Manager and Parameter Store.

mod identity;
mod signature;

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};
use stallage_api::secrets::{Aws, AwsService};
use stallage_platform::json::items;

use self::identity::Caller;
use super::http::Reply;
use super::{Calls, Credentials, MAX_PAGES, Search, Session, or, too_many_pages};
use crate::failure::Failure;
use crate::values::Payload;

struct Store {
    caller: Caller,
    service: AwsService,
    prefix: String,
}

pub(super) async fn sign_in(
    aws: &Aws,
    credentials: &Credentials<'_>,
    calls: &Calls,
) -> Result<Arc<dyn Session>, Failure> {
    let caller = Caller::sign_in(aws, credentials, calls).await?;
    Ok(Arc::new(Store { caller, service: aws.service, prefix: aws.prefix.clone() }))
}

impl Store {
    async fn call(&self, calls: &Calls, operation: &str, body: &Value) -> Result<Reply, Failure> {
        let (service, target) = match self.service {
            AwsService::SecretsManager => ("secretsmanager", format!("secretsmanager.{operation}")),
            AwsService::ParameterStore => ("ssm", format!("AmazonSSM.{operation}")),
        };
        let headers = [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", &target)];
        calls.send(self.caller.request(service, &headers, body.to_string())?).await
    }

    /// The operation that lists, its first request, and where its reply has the entries.
    fn listing(&self, search: &Search<'_>) -> (&'static str, Value, &'static str) {
        let root = format!("{}{}", self.prefix, search.root);
        if self.service == AwsService::SecretsManager {
            let mut request = json!({ "MaxResults": 100 });
            // A filter that starts with '!' is a negation.
            if !root.is_empty() && !root.starts_with('!') {
                request["Filters"] = json!([{ "Key": "name", "Values": [root] }]);
            }
            return ("ListSecrets", request, "/SecretList");
        }
        let tags =
            search.tags.iter().map(|(key, value)| json!({ "Key": format!("tag:{key}"), "Values": [value] }));
        let folder =
            root.rsplit_once('/').map(|(folder, _)| folder.trim_matches('/')).filter(|it| !it.is_empty());
        // A policy can allow this one for a folder, and DescribeParameters only for all.
        if let Some(folder) = folder.filter(|_| search.tags.is_empty()) {
            let request = json!({ "Path": format!("/{folder}"), "Recursive": true });
            return ("GetParametersByPath", request, "/Parameters");
        }
        let path = folder
            .map(|folder| json!({ "Key": "Path", "Option": "Recursive", "Values": [format!("/{folder}")] }));
        (
            "DescribeParameters",
            json!({ "MaxResults": 50, "ParameterFilters": tags.chain(path).collect::<Value>() }),
            "/Parameters",
        )
    }
}

#[async_trait]
impl Session for Store {
    async fn get(&self, calls: &Calls, key: &str, version: &str) -> Result<Payload, Failure> {
        let name = format!("{}{key}", self.prefix);
        let (operation, request) = match (self.service, version.strip_prefix("uuid/")) {
            (AwsService::SecretsManager, Some(id)) => {
                ("GetSecretValue", json!({ "SecretId": name, "VersionId": id }))
            }
            (AwsService::SecretsManager, None) => {
                ("GetSecretValue", json!({ "SecretId": name, "VersionStage": or(version, "AWSCURRENT") }))
            }
            (AwsService::ParameterStore, _) => {
                let name = if version.is_empty() { name } else { format!("{name}:{version}") };
                ("GetParameter", json!({ "Name": name, "WithDecryption": true }))
            }
        };
        let reply = self.call(calls, operation, &request).await?;
        let message = reply.text("/Message").or_else(|_| reply.text("/message")).unwrap_or_default();
        let is_absent = match reply.code() {
            "ResourceNotFoundException" | "ParameterNotFound" => true,
            // A secret that awaits deletion.
            "InvalidRequestException" => {
                message.contains("marked for deletion") || message.contains("marked deleted")
            }
            _ => false,
        };
        if is_absent {
            return Err(Failure::not_found());
        }
        let reply = reply.success()?;
        Ok(Payload::Bytes(match self.service {
            AwsService::SecretsManager if reply.json["SecretBinary"].is_string() => {
                reply.bytes("/SecretBinary")?
            }
            AwsService::SecretsManager => reply.text("/SecretString")?.into(),
            AwsService::ParameterStore => reply.text("/Parameter/Value")?.into(),
        }))
    }

    async fn list(&self, calls: &Calls, search: &Search<'_>) -> Result<Vec<String>, Failure> {
        let (operation, mut request, entries) = self.listing(search);
        let mut keys = Vec::new();
        for _ in 0..MAX_PAGES {
            let reply = self.call(calls, operation, &request).await?.success()?;
            let mut names = Vec::new();
            for entry in reply.list(entries)? {
                // Parameter Store filters by tags exactly. Secrets Manager does not, but lists them.
                let tag =
                    |tag: &Value| (tag["Key"].as_str().unwrap_or_default().to_owned(), tag["Value"].clone());
                let tagged = self.service == AwsService::ParameterStore
                    || search.is_tagged(&items(&entry["Tags"]).iter().map(tag).collect());
                let key = entry["Name"].as_str().and_then(|name| name.strip_prefix(&self.prefix));
                names.extend(key.filter(|_| tagged).map(str::to_owned));
            }
            let next = reply.into_link("/NextToken");
            keys.extend(search.select(names).await?);
            if next.is_empty() {
                return Ok(keys);
            }
            request["NextToken"] = next.into();
        }
        Err(too_many_pages())
    }

    async fn validate(&self, calls: &Calls) -> Result<(), Failure> {
        self.caller.sts(calls, "GetCallerIdentity", Vec::new()).await.map(drop)
    }
}
