use std::io::{self, Write};

use clap::ValueEnum;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::Format;

#[derive(clap::Args)]
pub struct Logging {
    /// The least that is worth a line
    #[arg(long, env = "FLEXOR_LOG_LEVEL", value_enum, ignore_case = true, default_value_t = Level::Info, value_name = "LEVEL")]
    log_level: Level,
    /// The form of the lines
    #[arg(long, env = "FLEXOR_LOG_FORMAT", value_enum, ignore_case = true, default_value_t = Format::Text, value_name = "FORMAT")]
    log_format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    #[value(alias = "trace")]
    Debug,
}

impl Logging {
    /// Only Flexor's own lines: a library's may quote a Secret.
    pub fn start(&self) {
        let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(|| OneLine(io::stderr()));
        let lines = match self.log_format {
            Format::Text => lines.boxed(),
            Format::Json => {
                lines.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed()
            }
        };
        let level = match self.log_level {
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
            Level::Debug => LevelFilter::DEBUG,
        };
        tracing_subscriber::registry().with(lines).with(Targets::new().with_target("flexor", level)).init();
    }
}

/// Gets one whole log line in each write. A line break inside it comes from a tenant's or a driver's text, and would
/// let that text pass for a line of Flexor's.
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
