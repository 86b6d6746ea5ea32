//! This file holds the settings that come from the controller's flags.

pub struct Settings {
    pub namespace: String,
    /// Identifies this process in the leader election Lease.
    pub identity: String,
    pub startup_taint: String,
}
