//! Why a copy has failed.

use flexor_api::MAX_PAUSE;

#[derive(Debug, thiserror::Error)]
pub enum CopyFailure {
    #[error("{0}")]
    Failed(String),
    /// The agent tries again by itself, and the copy goes on from where it was.
    #[error("{0}")]
    Interrupted(String),
    #[error("Flexor's process `{0}` has ended with no result: {1}")]
    Ended(&'static str, String),
    #[error("the copy was cancelled")]
    Cancelled,
    #[error("the task does not say what to copy")]
    NoSource,
    #[error(
        "the last changes take longer to read than the {0} s for which the source's pods may be paused, so those go on: raise \
         {MAX_PAUSE}, or try when they write less"
    )]
    PauseTooShort(u32),
    #[error("a pod has begun to write to the source, and {MAX_PAUSE} is 0")]
    MayNotPause,
    #[error(
        "the pod {0} cannot be paused, since it has no cgroup of its own: end it, or turn on the kubelet's cgroupsPerQOS"
    )]
    NoCgroup(String),
    #[error("a pod on another node may have written to the source meanwhile")]
    OtherNode,
    #[error("the source still changes, so something other than its pods writes to it: stop that")]
    NotStill,
    #[error("the new volume's driver ended with files that it had not stored")]
    Unstored,
}
