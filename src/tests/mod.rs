//! Tests of the controller and the agent together, with no cluster. Both run in this process, against a mock API
//! server and temporary folders. Drivers are real scripts, and the tests that need root make real mounts.

#[cfg(feature = "privileged-tests")]
mod api_faults;
mod attaching;
mod cluster;
#[cfg(feature = "privileged-tests")]
mod commands;
#[cfg(feature = "privileged-tests")]
mod csi;
#[cfg(feature = "privileged-tests")]
mod detaching;
#[cfg(feature = "privileged-tests")]
mod devices;
mod downloads;
mod driver;
#[cfg(feature = "privileged-tests")]
mod filesystems;
#[cfg(feature = "privileged-tests")]
mod flex_volumes;
mod folder;
#[cfg(feature = "privileged-tests")]
mod healing;
mod installing;
#[cfg(feature = "privileged-tests")]
mod kubelet;
mod layers;
mod leading;
#[cfg(feature = "privileged-tests")]
mod live_attributes;
#[cfg(feature = "privileged-tests")]
mod live_errors;
#[cfg(feature = "privileged-tests")]
mod live_volumes;
mod mock_api;
mod node;
#[cfg(feature = "privileged-tests")]
mod pod;
#[cfg(feature = "privileged-tests")]
mod policy;
mod provisioning;
#[cfg(feature = "privileged-tests")]
mod ready_made;
#[cfg(feature = "privileged-tests")]
mod refreshing;
#[cfg(feature = "privileged-tests")]
mod restarts;
#[cfg(feature = "privileged-tests")]
mod revisions;
mod rollouts;
#[cfg(feature = "privileged-tests")]
mod test_volumes;
#[cfg(feature = "privileged-tests")]
mod unattached;
#[cfg(feature = "privileged-tests")]
mod volume_status;
mod waiting;
mod watching;
