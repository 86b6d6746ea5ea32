//! Flexor, a volume agent for Kubernetes nodes. `ARCHITECTURE.md` is the map of these modules.

mod agent;
mod api;
mod cli;
mod cluster;
mod controller;
mod csi;
mod fetch;
mod flex;
mod host;
mod projection;
mod support;
mod volume;

pub use cli::run;
