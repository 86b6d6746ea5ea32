//! Tests Flexor on a real cluster. `scripts/test` starts the cluster, installs Flexor, and runs
//! these tests inside it.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    reason = "a failed step is a failed test"
)]

mod access_modes;
mod admission;
mod adoption;
mod bare_node;
mod chart;
mod claims;
mod commands;
mod csi;
mod deleted_nodes;
mod detaching;
mod disks;
mod disruptive;
mod docs;
mod flex;
mod flex_parity;
mod git_driver;
mod harness;
mod healing;
mod holders;
mod install;
mod live;
mod live_attributes;
mod live_parity;
mod migration;
mod monitoring;
mod moves;
mod plugin;
mod provisioned_drivers;
mod provisioning;
mod rclone_driver;
mod ready_made;
mod rollout;
mod roots;
mod runner;
mod snapshots;
mod sources;
mod supervised;
mod three_nodes;
mod virtual_machine;
