//! Flexor, a volume agent for Kubernetes nodes. `ARCHITECTURE.md` is the map of these modules.

mod agent;
mod check;
mod cli;
mod cluster;
mod controller;
mod copier;
mod csi;
mod drivers;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod host;
mod protocol;
mod shim;
mod state;
mod support;
mod telemetry;
#[cfg(test)]
mod tests;
mod tool;
mod volumes;

pub use crate::cli::run;
