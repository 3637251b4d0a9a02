//! Reading bodies within limits, and writing JSON.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kube::core::response::reason;
use serde_json::Value;
use tokio::time::timeout;

use crate::Refusal;

const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// Reads a whole body of at most `limit_mib` MiB. One that announces more is refused unread.
pub(crate) async fn read(mut body: Body, limit_mib: usize) -> Result<Bytes, Refusal> {
    let limit = limit_mib << 20;
    if body.size_hint().lower() <= limit as u64 {
        match timeout(READ_TIMEOUT, Limited::new(&mut body, limit).collect()).await {
            Ok(Ok(collected)) => return Ok(collected.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => {}
            Ok(Err(error)) => {
                return Err(Refusal::bad_request(format!("the request body broke off: {error}")));
            }
            Err(_) => {
                return Err(Refusal::new(
                    408,
                    reason::TIMEOUT,
                    "the request body took more than 30 s to arrive",
                ));
            }
        }
    }
    drain(body, limit_mib);
    let message =
        format!("the request body is larger than the limit of {limit_mib} MiB: send a smaller object");
    Err(Refusal::new(413, reason::REQUEST_ENTITY_TOO_LARGE, message))
}

/// Closing on a client that is still sending resets the connection, and a refusal is lost with it.
pub(crate) fn drain(body: Body, limit_mib: usize) {
    let mut rest = Limited::new(body, 4 * (limit_mib << 20));
    tokio::spawn(timeout(READ_TIMEOUT, async move { while let Some(Ok(_)) = rest.frame().await {} }));
}

pub(crate) fn json(code: StatusCode, value: &Value) -> Response {
    (code, [(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}
