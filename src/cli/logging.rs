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
        let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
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
