//! Feeding a watch's client, and noticing when it stops reading.
//!
//! A response's body is polled only while the client takes it, so a body cannot time itself out.

use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use tokio::sync::mpsc;

/// Passes `lines` on, and drops them, with all that they hold, once the reader has taken none for `patience`.
pub(super) fn pump(
    lines: impl Stream<Item = String> + Send + 'static,
    patience: Duration,
) -> impl Stream<Item = String> {
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut lines = std::pin::pin!(lines.take_until(sender.closed()));
        while let Some(line) = lines.next().await
            && sender.send_timeout(line, patience).await.is_ok()
        {}
    });
    stream::poll_fn(move |context| receiver.poll_recv(context))
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    /// `lines`, and what resolves once they have been dropped.
    fn held(lines: impl Stream<Item = String>) -> (impl Stream<Item = String>, oneshot::Receiver<()>) {
        let (seat, vacated) = oneshot::channel();
        (lines.inspect(move |_| assert!(!seat.is_closed())), vacated)
    }

    #[tokio::test]
    async fn a_reader_that_stops_is_dropped_and_finds_an_end() {
        let (lines, vacated) = held(stream::repeat("line".to_owned()));
        let unread = pump(lines, Duration::from_millis(10));
        vacated.await.unwrap_err();
        assert_eq!(unread.collect::<Vec<_>>().await, ["line"]);
    }

    #[tokio::test]
    async fn a_reader_that_leaves_frees_a_quiet_watch() {
        let (lines, vacated) = held(stream::pending());
        drop(pump(lines, Duration::MAX));
        vacated.await.unwrap_err();
    }
}
