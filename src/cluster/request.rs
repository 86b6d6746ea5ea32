//! This file makes single requests to the API server, each with a timeout and a typed error.

use std::{fmt::Debug, time::Duration};

use kube::{
    Api, Resource,
    api::{Patch, PatchParams},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::support::describe;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
    #[error("the API server gave no answer in time")]
    TimedOut,
    #[error("the API server has another version of the object than the one that was read before")]
    Outdated,
}

impl ApiError {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused(status) => Some(status.code),
            Self::Outdated => Some(409),
            Self::Unreachable(_) | Self::TimedOut => None,
        }
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            // The error's text would quote the object, which may be a Secret.
            kube::Error::SerdeError(_) => {
                Self::Unreachable("its answer cannot be decoded".to_owned())
            }
            kube::Error::Service(cause) => Self::Unreachable(describe(&*cause)),
            other => Self::Unreachable(describe(&other)),
        }
    }
}

/// Runs an API call with a timeout.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    Ok(tokio::time::timeout(CALL_TIMEOUT, request)
        .await
        .map_err(|_| ApiError::TimedOut)??)
}

/// Replaces the whole status of an object, so that fields that `status` omits are removed.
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
    let version = |object: &K| {
        object
            .meta()
            .resource_version
            .as_ref()
            .and_then(|version| version.parse::<u64>().ok())
    };
    one.meta().uid == other.meta().uid && version(one) > version(other)
}
