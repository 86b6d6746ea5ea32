//! The custom resources and the names that users write. This crate does no I/O.
//!
//! Its Rust interface is for Flexor's own programs, and may change in any release. The CRDs are the
//! stable interface.

mod capacity;
mod commands;
mod condition;
mod config_map_content;
mod copy;
mod crds;
mod driver;
mod driver_name;
mod driver_status;
mod keeping;
mod marks;
mod moving;
mod node;
mod quantity;
mod query;
mod replacement;
mod revision;
mod rollout;
mod rules;
mod selector;
mod source;
mod task;
#[cfg(test)]
mod testing;
mod text;
mod unattached;
mod verb;
mod volume;
mod volume_health;

pub use capacity::*;
pub use commands::*;
pub use condition::*;
pub use config_map_content::*;
pub use copy::*;
pub use crds::*;
pub use driver::*;
pub use driver_name::*;
pub use driver_status::*;
pub use keeping::*;
pub use marks::*;
pub use moving::*;
pub use node::*;
pub use quantity::*;
pub use query::*;
pub use replacement::*;
pub use revision::*;
pub use rollout::*;
pub use selector::*;
pub use source::*;
pub use task::*;
pub use text::*;
pub use unattached::*;
pub use verb::*;
pub use volume::*;
pub use volume_health::*;

/// The CSI driver that runs the drivers of FlexDrivers.
pub const FLEX_CSI_DRIVER: &str = "flex.flexor.dev";
/// The same, for PersistentVolumes that need no VolumeAttachment. See [`Unattached`].
pub const MOUNT_CSI_DRIVER: &str = "mount.flexor.dev";
/// The two names under which drivers serve.
pub const FLEX_CSI_DRIVERS: [&str; 2] = [FLEX_CSI_DRIVER, MOUNT_CSI_DRIVER];
/// The CSI driver that serves live projected volumes.
pub const LIVE_CSI_DRIVER: &str = "projected.flexor.dev";
/// The option that tells `attach` where a PersistentVolume was last attached, so that a driver with
/// node-local storage can refuse to make an empty volume elsewhere. FlexVolume drivers ignore the keys
/// under this prefix that they do not know.
pub const LAST_NODE_OPTION: &str = "kubernetes.io/flexor.lastNode";
/// The volume attribute that names the driver.
pub const DRIVER_ATTRIBUTE: &str = "flexor.dev/driver";
/// The volume attribute that keeps a pod's `fsGroup` from changing the volume's files.
pub const IGNORE_FS_GROUP: &str = "flexor.dev/ignore-fs-group";
