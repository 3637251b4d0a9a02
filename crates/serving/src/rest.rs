//! An aggregated API that clients cannot tell from a built-in one.
//!
//! kube-apiserver has authenticated the caller and checked the verb before a request gets here. What the
//! caller may see or change beyond that is the [`View`]'s decision.

mod decode;
mod discovery;
mod journal;
mod openapi;
mod params;
mod patch;
mod pump;
mod read;
mod render;
mod selector;
mod view;
mod write;

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::{Method, Request, StatusCode};
use kube::core::response::reason;
use percent_encoding::percent_decode_str;
use prometheus_client::registry::Registry;
use stallage_api::Syntax;
use tokio_util::sync::CancellationToken;

pub use self::journal::{Batch, Creation, Journal, JournalPage, JournalQuery};
use self::params::Params;
pub use self::patch::Patch;
use self::read::Watchers;
use self::render::Form;
pub use self::selector::{FieldTest, Selection};
pub use self::view::{
    Access, Column, ListQuery, Page, Resource, View, WatchEvent, WatchQuery, WatchStart, WatchStream,
    WriteOptions, Written,
};
use crate::metrics::{Handler, Metrics};
use crate::{Caller, Refusal, body};

pub(crate) struct Api {
    views: Vec<Arc<dyn View>>,
    pub(crate) journal: Option<Arc<dyn Journal>>,
    watchers: Watchers,
    metrics: Metrics,
}

/// One request to one view.
struct Call<'a> {
    view: &'a Arc<dyn View>,
    journal: Option<&'a Arc<dyn Journal>>,
    caller: Caller,
    params: Params,
    form: Form,
}

impl Api {
    pub(crate) fn new(
        views: Vec<Arc<dyn View>>,
        metrics: Metrics,
        shutdown: CancellationToken,
        registry: &mut Registry,
    ) -> Self {
        Self { views, journal: None, watchers: Watchers::new(shutdown, registry), metrics }
    }

    pub(crate) async fn handle(
        &self,
        caller: Caller,
        path: &[&str],
        request: Request<Body>,
    ) -> Result<Response, Refusal> {
        if let (Some(journal), ["apis", group, version, rest @ ..]) = (&self.journal, path)
            && (*group, *version) == (journal.resource().group, journal.resource().version)
            && !rest.is_empty()
        {
            return self.handle_journal(&**journal, &caller, rest, request).await;
        }
        let (group, version, plural, name) = match *path {
            ["apis", group, version, plural] => (group, version, plural, None),
            ["apis", group, version, plural, name] => (group, version, plural, Some(name)),
            _ => return self.describe(path, &request).ok_or_else(no_such_path),
        };
        let serves = |resource: &Resource| {
            (resource.group, resource.version, resource.plural) == (group, version, plural)
        };
        let view = self.views.iter().find(|view| serves(view.resource())).ok_or_else(no_such_path)?;
        let name = name.map(parse_name).transpose()?;
        let params = Params::parse(request.uri().query().unwrap_or_default());
        let form = Form::negotiate(request.headers(), &params)?;
        let call = Call { view, journal: self.journal.as_ref(), caller, params, form };

        let started = Instant::now();
        let (verb, outcome) = match (request.method().clone(), name.as_deref()) {
            (Method::GET, name) if call.params.flag("watch") => {
                ("watch", call.watch(name, &self.watchers).await)
            }
            (Method::GET, None) => ("list", call.list().await),
            (Method::GET, Some(name)) => ("get", call.get(name).await),
            (Method::POST, None) => ("create", call.create(request).await),
            (Method::PUT, Some(name)) => ("update", call.replace(name, request).await),
            (Method::PATCH, Some(name)) => ("patch", call.patch(name, request).await),
            (Method::DELETE, Some(name)) => ("delete", call.delete(name, request).await),
            _ => {
                let message = "the server does not allow this method on the requested resource";
                return Err(Refusal::new(405, reason::METHOD_NOT_ALLOWED, message));
            }
        };
        let response = outcome.unwrap_or_else(IntoResponse::into_response);
        let code = response.status().as_u16();
        self.metrics.record(Handler { handler: view.resource().plural, verb }, code, started);
        tracing::debug!(user = call.caller.name, verb, resource = plural, name, code, "served");
        Ok(response)
    }

    async fn handle_journal(
        &self,
        journal: &dyn Journal,
        caller: &Caller,
        path: &[&str],
        request: Request<Body>,
    ) -> Result<Response, Refusal> {
        let (served, started) = (journal.resource().plural, Instant::now());
        let (verb, target) = match *path {
            ["imports"] => return self.receive(request, true).await,
            [plural] if plural == served => ("list", (None, None)),
            ["namespaces", namespace, plural] if plural == served => ("list", (Some(namespace), None)),
            ["namespaces", namespace, plural, name] if plural == served => {
                ("get", (Some(namespace), Some(name)))
            }
            _ => return Err(no_such_path()),
        };
        let response = journal::read(journal, caller, target, request).await.into_response();
        self.metrics.record(Handler { handler: served, verb }, response.status().as_u16(), started);
        Ok(response)
    }

    /// Takes a batch of audit events from a sender that may add them.
    pub(crate) async fn receive(&self, request: Request<Body>, imported: bool) -> Result<Response, Refusal> {
        let off = "the audit trail is off: start `stallage serve` with --audit-store";
        let journal = self.journal.clone().ok_or_else(|| Refusal::new(404, reason::NOT_FOUND, off))?;
        if request.method() != Method::POST {
            return Err(Refusal::new(405, reason::METHOD_NOT_ALLOWED, "send an EventList with POST"));
        }
        let (handler, started) = (journal.resource().plural, Instant::now());
        let receipt = journal.receive(Batch { body: request.into_body(), imported }).await;
        let response = receipt.map(|receipt| body::json(StatusCode::OK, &receipt)).into_response();
        self.metrics.record(Handler { handler, verb: "create" }, response.status().as_u16(), started);
        Ok(response)
    }

    /// Answers the paths that describe the API.
    fn describe(&self, path: &[&str], request: &Request<Body>) -> Option<Response> {
        let views = self.views.iter().map(|view| view.resource());
        let all: Vec<&Resource> =
            views.chain(self.journal.iter().map(|journal| journal.resource())).collect();
        let within = |group: &str, version: Option<&str>| {
            let wanted =
                |r: &&Resource| r.group == group && version.is_none_or(|version| r.version == version);
            Some(all.iter().copied().filter(wanted).collect::<Vec<_>>()).filter(|found| !found.is_empty())
        };
        let document = match *path {
            _ if request.method() != Method::GET => return None,
            ["apis"] => return Some(discovery::root(&all, request.headers())),
            ["apis", group] => discovery::group(&within(group, None)?),
            ["apis", group, version] => discovery::resources(&within(group, Some(version))?),
            ["openapi", "v2"] => openapi::v2(&all),
            ["openapi", "v3"] => openapi::v3_index(&all),
            ["openapi", "v3", "apis", group, version] => openapi::v3(&within(group, Some(version))?),
            _ => return None,
        };
        Some(body::json(StatusCode::OK, &document))
    }
}

fn no_such_path() -> Refusal {
    Refusal::new(404, reason::NOT_FOUND, "the server could not find the requested resource")
}

fn parse_name(segment: &str) -> Result<String, Refusal> {
    let name = percent_decode_str(segment).decode_utf8_lossy();
    Syntax::PathSegment
        .check("name", &name)
        .map_or(Ok(name.into_owned()), |error| Err(Refusal::bad_request(error)))
}
