//! Manages the drivers on a node: fetches them, stores their revisions, installs them, and provides
//! them to volumes.

pub mod catalogue;
pub mod fetch;
pub mod installer;
pub mod plugin_folder;
pub mod resolve;
pub mod roots;
pub mod store;
