//! Defines the logging flags that the agent and the controller share.

use clap::ValueEnum;
use tracing::level_filters::LevelFilter;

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
    pub fn start(&self) {
        let level = match self.log_level {
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
            Level::Debug => LevelFilter::DEBUG,
        };
        crate::telemetry::logging::start(level, self.log_format == Format::Json);
    }
}
