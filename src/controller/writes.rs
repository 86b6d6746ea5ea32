//! This file has what the writes of all jobs share.

use futures::StreamExt;
use kube::{
    Resource,
    api::{DeleteParams, Preconditions},
};

use super::cache::Cache;
use crate::cluster::{ApiError, events::Events};

pub struct Context {
    pub cache: std::sync::Arc<Cache>,
    pub events: Events,
    /// Flexor's own namespace.
    pub namespace: String,
}

/// How many writes one key makes at once.
pub const CONCURRENT_WRITES: usize = 16;

/// Makes all of these independent writes, and returns the first error.
pub async fn write_all(
    writes: impl IntoIterator<Item = impl Future<Output = Result<(), ApiError>>>,
) -> Result<(), ApiError> {
    let outcomes = futures::stream::iter(writes).buffer_unordered(CONCURRENT_WRITES);
    outcomes.fold(Ok(()), async |all, one| all.and(one)).await
}

/// A conflict or a deleted object only means that the cache was out of date.
pub fn is_conflict(error: &ApiError) -> bool {
    matches!(error.code(), Some(404 | 409))
}

pub fn log_failure(error: &ApiError) {
    if !is_conflict(error) {
        tracing::warn!(%error, "a write failed");
    }
}

/// A write that the cache does not show yet is planned again, and then finds its work done. Returns the
/// answer if this write did the work.
pub fn unless_done<T>(outcome: Result<T, ApiError>, code: u16) -> Result<Option<T>, ApiError> {
    match outcome {
        Err(error) if error.code() == Some(code) => Ok(None),
        other => other.map(Some),
    }
}

/// Deletes this very object, and not a later one of the same name.
pub fn only(object: &impl Resource) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions {
        uid: object.meta().uid.clone(),
        resource_version: None,
    })
}

/// Like [`only`], and the delete also fails if the object has changed.
pub fn only_unchanged(object: &impl Resource) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions {
        uid: object.meta().uid.clone(),
        resource_version: object.meta().resource_version.clone(),
    })
}
