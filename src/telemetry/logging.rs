//! Writes log lines to stderr, as text or as JSON.

use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// Only Flexor's own lines are written, because a library's line may quote a Secret.
pub fn start(level: LevelFilter, is_json: bool) {
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(|| OneLine(io::stderr()));
    let lines = if is_json {
        lines
            .json()
            .flatten_event(true)
            .with_current_span(false)
            .boxed()
    } else {
        lines.boxed()
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(Targets::new().with_target("flexor", level))
        .init();
}

/// A writer that escapes line breaks. Each write is one whole log line, so a line break inside it
/// comes from a tenant's or a driver's text. Unescaped, that text could forge a log line.
struct OneLine<W>(W);

impl<W: Write> Write for OneLine<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(line));
        let escaped = text.replace('\n', r"\n").replace('\r', r"\r") + "\n";
        self.0.write_all(escaped.as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_with_line_breaks_stays_one_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let output = file.reopen().unwrap();
        let lines = tracing_subscriber::fmt()
            .without_time()
            .with_writer(move || OneLine(output.try_clone().unwrap()));
        tracing::subscriber::with_default(
            lines.finish(),
            || tracing::warn!(error = %"a\rb", "path\n INFO forged"),
        );
        let written = std::fs::read_to_string(file).unwrap();
        assert!(
            written.ends_with("path\\n INFO forged error=a\\rb\n") && written.lines().count() == 1,
            "{written}"
        );
    }
}
