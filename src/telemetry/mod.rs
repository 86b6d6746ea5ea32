//! What a process tells its operators: logs, spans, metrics and health probes.

pub mod logging;
pub mod metrics;
pub mod operation;
pub mod probes;
