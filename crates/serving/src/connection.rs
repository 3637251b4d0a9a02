//! The HTTP settings of a connection to the TLS port.

use std::time::Duration;

use hyper_util::rt::{TokioExecutor, TokioTimer};
use hyper_util::server::conn::auto;

pub(crate) fn builder() -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    // Longer than the 90 s for which Go clients keep an idle connection, so that they close it first.
    builder.http1().timer(TokioTimer::new()).header_read_timeout(Duration::from_mins(2));
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(Duration::from_secs(30))
        .max_concurrent_streams(1000);
    builder
}
