//! Defines why a command fails. Each message names the remedy, where there is one.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the kubeconfig cannot be used: {0}")]
    Config(String),
    #[error("{0}. To read, you need the ClusterRole flexor-view")]
    Forbidden(String),
    #[error("the cluster has no {0}: install Flexor, or apply the manifests of this release")]
    NotInstalled(String),
    #[error("{0} was not found")]
    NotFound(String),
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
    #[error("the API server gave no answer in time: raise --request-timeout")]
    RequestTimeout,
    #[error("{0}")]
    Usage(String),
    #[error("the result is not complete, since some nodes did not answer in full")]
    Incomplete,
    #[error("timed out waiting for {0}")]
    Timeout(String),
    #[error("the rollout has stopped: {0}")]
    RolloutFailed(String),
    #[error("cannot undo: {0}")]
    CannotUndo(String),
    #[error("cannot undelete: {0}")]
    Undelete(#[from] UndeleteError),
    #[error(transparent)]
    Adopt(#[from] crate::adopt::Refusal),
    #[error(transparent)]
    Move(#[from] crate::moves::Refusal),
    #[error("{0}")]
    Findings(String),
    #[error("cannot encode or decode an object: {0}")]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Output(#[from] io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum UndeleteError {
    #[error("{0} is not a claim: write pvc/NAME or pv/NAME")]
    Kind(String),
    #[error("no volume of Flexor's is kept for {0}: see kubectl flexor claims -A")]
    NothingKept(String),
    #[error(
        "several volumes are kept for that claim: name one of {0}. kubectl flexor claims -o wide describes them"
    )]
    Several(String),
    #[error(
        "a new claim {0} exists, and may have data of its own. Set persistentVolumeReclaimPolicy to Retain on its volume \
         and on {1}. Then stop its workload, delete that claim, and run kubectl flexor undelete pv/{1}"
    )]
    NameTaken(String, String),
    #[error(
        "the volume {0} is not kept any more, and its delete may have begun. To prevent another try, set its \
         persistentVolumeReclaimPolicy to Retain. Check on the storage what is left, before you use it"
    )]
    TooLate(String),
    #[error(
        "the PersistentVolume {0} has been deleted too. Save its YAML, set its persistentVolumeReclaimPolicy to Retain so \
         that it goes, create it again, and run this again"
    )]
    VolumeDeleted(String),
}

impl Error {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused(status) if status.code == 404)
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.code == 403 => Self::Forbidden(status.message),
            kube::Error::Api(status) => Self::Refused(status),
            kube::Error::SerdeError(error) => Self::Json(error),
            other => Self::Unreachable(root_cause(&other)),
        }
    }
}

/// The outer errors of an HTTP client only name its layers.
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
