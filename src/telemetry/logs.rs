//! Logs go to standard error: text on a terminal, JSON elsewhere.

use std::io::IsTerminal;

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{EnvFilter, LevelFilter, filter_fn};
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Text on a terminal, JSON elsewhere
    Auto,
    Text,
    Json,
}

/// Flushes what is queued when dropped.
pub struct Flush(Option<WorkerGuard>);

pub fn init(format: Format) -> Flush {
    // If nobody reads the log, lines are dropped, so that requests never stall.
    let (writer, guard) = NonBlockingBuilder::default()
        .lossy(true)
        .buffered_lines_limit(2048)
        .finish(std::io::stderr());
    let is_terminal = std::io::stderr().is_terminal();
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let lines = match (format, is_terminal) {
        (Format::Text, _) | (Format::Auto, true) => {
            lines.with_ansi(is_terminal && std::env::var_os("NO_COLOR").is_none()).boxed()
        }
        _ => lines.json().flatten_event(true).boxed(),
    };
    // A release has no lines at `trace`, and tracing would complain of that level in raw, coloured text.
    let wanted = std::env::var("RUST_LOG").unwrap_or_default().replace("trace", "debug");
    let level =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).parse_lossy(wanted);
    // At their finer levels, libraries log bodies and credentials.
    let own_only = filter_fn(|event| event.target().starts_with(env!("CARGO_CRATE_NAME")));
    tracing_subscriber::registry().with(level).with(own_only).with(lines).init();
    Flush(Some(guard))
}

impl Drop for Flush {
    /// Flushes on another thread, because the flush would never end if nobody reads the log.
    fn drop(&mut self) {
        let guard = self.0.take();
        let (flushed, is_flushed) = std::sync::mpsc::channel::<()>();
        let _ = std::thread::Builder::new().spawn(move || drop((guard, flushed)));
        let _ = is_flushed.recv_timeout(std::time::Duration::from_secs(2));
    }
}
