//! Lists the commands. Each has its flags in its own file.

use crate::{
    adopt, claims, cluster::Connection, doctor, logs, moves, output::Printer, release, rollout,
    undelete, volumes, wait,
};

/// Look at Flexor's volumes and drivers, across the cluster
#[derive(clap::Parser)]
#[command(
    name = "kubectl-flexor",
    bin_name = "kubectl flexor",
    version,
    disable_help_subcommand = true
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub printer: Printer,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// List volumes, with their states and last errors
    #[command(alias = "volume")]
    Volumes(volumes::Flags),
    /// List claims, mounted or not, with their nodes, sizes and states
    #[command(alias = "claim")]
    Claims(claims::Flags),
    /// Take over hostPath and local volumes where they lie, such as local-path-provisioner's
    Adopt(adopt::Flags),
    /// Bring back a deleted claim whose volume is still kept
    Undelete(undelete::Flags),
    /// Move node-local claims to another node, and restart their pods there
    Move(moves::MoveFlags),
    /// Cordon a node, and move all its volumes to other nodes
    Evacuate(moves::EvacuateFlags),
    /// Print the recent driver calls of a pod's volumes, and the output of their daemons
    Logs(logs::Flags),
    /// Wait until every volume has the current version of a Secret or a ConfigMap
    Wait(wait::Flags),
    /// Follow or undo the rollout of a FlexDriver
    #[command(subcommand)]
    Rollout(rollout::Command),
    /// Say that a deleted Node's machine is off, so that its volumes may go elsewhere
    Release(release::Flags),
    /// Check the installation, and say how to mend each fault
    Doctor(doctor::Flags),
}
