//! Talking to the API server: connections, credentials, watches and events.

mod connections;
mod credentials;
pub mod events;
mod exec_plugin;
pub mod follow;
pub mod pod;
mod pod_trim;
pub mod pods;
mod stand_ins;
pub mod troubles;
mod watch;

use std::{fmt::Debug, time::Duration};

use kube::{
    Api, Resource,
    api::{Patch, PatchParams},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

pub use credentials::{Credentials, SERVICE_ACCOUNT_FOLDER};

use crate::support::describe;

const CALL_DEADLINE: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
    #[error("the API server gave no answer in time")]
    TimedOut,
}

impl ApiError {
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            // Its text would quote the object, which may be a Secret.
            kube::Error::SerdeError(_) => Self::Unreachable("its answer cannot be decoded".to_owned()),
            kube::Error::Service(cause) => Self::Unreachable(describe(&*cause)),
            other => Self::Unreachable(describe(&other)),
        }
    }
}

/// Gives an API call its deadline.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    Ok(tokio::time::timeout(CALL_DEADLINE, request).await.map_err(|_| ApiError::TimedOut)??)
}

/// Sets the whole of an object's status, so that fields which are now absent go.
pub async fn replace_status<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    name: &str,
    status: &impl Serialize,
) -> Result<K, ApiError> {
    let patch = serde_json::from_value(json!([{"op": "add", "path": "/status", "value": status}]))
        .map_err(kube::Error::SerdeError)?;
    call(api.patch_status(name, &PatchParams::default(), &Patch::<()>::Json(patch))).await
}

/// Whether `one` is a later version of the same object than `other`.
pub fn is_newer<K: Resource>(one: &K, other: &K) -> bool {
    let version =
        |object: &K| object.meta().resource_version.as_ref().and_then(|version| version.parse::<u64>().ok());
    one.meta().uid == other.meta().uid && version(one) > version(other)
}
