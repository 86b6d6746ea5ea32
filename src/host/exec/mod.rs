//! Runs drivers and disk tools on the host, each call under a supervisor.

pub mod call_lock;
pub mod daemon_log;
pub mod root;
pub mod runner;
pub mod secret_files;
pub mod supervisor;
