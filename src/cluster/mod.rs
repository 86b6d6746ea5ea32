//! This module talks to the API server. It handles connections, credentials, watches and events.

pub mod assignment;
mod connections;
mod credentials;
pub mod events;
mod exec_plugin;
pub mod informer;
mod list_watch;
pub mod pod;
pub mod pod_store;
mod request;
mod stand_ins;
mod trimming;

pub use self::{
    credentials::{Credentials, SERVICE_ACCOUNT_FOLDER},
    request::{ApiError, call, is_newer, replace_status},
};
