//! Defines the errors of a fetch, and when to retry after each of them.

use std::time::Duration;

use crate::host::HostError;

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("{url} was not found (404): correct the address")]
    NotFound { url: String },
    #[error(
        "{url} refused the credentials, or their absence ({status}): for an image, check pullSecret and the repository's name"
    )]
    Refused { url: String, status: u16 },
    #[error("cannot fetch {url}: {cause}")]
    Unreachable { url: String, cause: String },
    #[error(
        "{url} answered {status}, so it is left alone for a while: use a mirror or a pullSecret if that is a rate limit"
    )]
    Throttled {
        url: String,
        status: u16,
        retry_after: Option<Duration>,
    },
    #[error("{url} has the sha256 {found}, not {expected}: correct whichever is wrong")]
    Checksum {
        url: String,
        found: String,
        expected: String,
    },
    #[error("{what} is past the size cap of {} MiB", cap >> 20)]
    TooLarge { what: String, cap: u64 },
    #[error(
        "there is no source for this node's architecture, {node}, only for: {offered}. Add one, or narrow nodeSelector"
    )]
    Architecture { node: &'static str, offered: String },
    #[error("{0:?} is not a file in the archive or the image: correct path")]
    PathMissing(String),
    #[error("the archive's entry {0:?} reaches outside its folder, so the archive is refused")]
    Escapes(String),
    #[error("cannot unpack the archive: {0}. If the download is the driver itself, remove path")]
    Unpack(std::io::Error),
    #[error("the download is an archive: set path to the file in it")]
    NeedsPath,
    #[error(
        "the download is compressed with bzip2, which Flexor cannot read: use gzip, xz, zstd or zip"
    )]
    Bzip2,
    #[error("cannot use the pull secret {name:?}: {cause}")]
    PullSecret { name: String, cause: String },
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Host(#[from] HostError),
}

/// When to retry a fetch that would fail again if it were retried soon. Each attempt uses some of a
/// registry's rate limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    /// Someone has to fix the problem on the server, which may happen in the next few seconds.
    Slowly,
    After(Duration),
    /// Someone else does the fetching, and the retry only looks whether that has finished.
    Soon,
}

const LONGEST_RETRY: Duration = Duration::from_secs(3600);

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(86_400);

impl Retry {
    /// Returns the delay after `failures` failures in a row. Jitter keeps the nodes from all
    /// retrying at the same time.
    pub fn delay(self, failures: u32) -> Duration {
        let slowly = Duration::from_secs(4_u64.saturating_pow(failures.saturating_sub(1)))
            .min(LONGEST_RETRY);
        let least = match self {
            Self::Slowly => slowly,
            Self::After(asked) => asked.min(LONGEST_RETRY_AFTER).max(slowly),
            Self::Soon => Duration::from_millis(100) * failures.clamp(1, 50),
        };
        least.mul_f64(1.0 + fastrand::f64() / 4.0)
    }
}

impl FetchError {
    /// Returns `None` for a transient failure, which may clear by itself at any moment.
    pub fn retry(&self) -> Option<Retry> {
        match self {
            Self::Unreachable { .. } | Self::PullSecret { .. } | Self::Host(_) => None,
            Self::Throttled { retry_after, .. } => {
                Some(retry_after.map_or(Retry::Slowly, Retry::After))
            }
            Self::NotFound { .. }
            | Self::Refused { .. }
            | Self::Checksum { .. }
            | Self::Invalid(_) => Some(Retry::Slowly),
            // The content is pinned by its hash, so only an edit of the FlexDriver can help. An
            // edit starts a new attempt at once.
            _ => Some(Retry::After(LONGEST_RETRY)),
        }
    }

    pub fn reason(&self) -> &'static str {
        match self {
            Self::NotFound { .. } => "SourceNotFound",
            Self::Refused { .. } => "CredentialsRefused",
            Self::Unreachable { .. } | Self::Throttled { .. } => "SourceUnreachable",
            Self::Checksum { .. } => "ChecksumMismatch",
            Self::TooLarge { .. } => "SourceTooLarge",
            Self::Architecture { .. } => "ArchitectureMissing",
            Self::PathMissing(_) => "PathMissing",
            Self::Escapes(_) => "ArchiveUnsafe",
            Self::Unpack(_) | Self::NeedsPath | Self::Bzip2 => "ArchiveInvalid",
            Self::PullSecret { .. } => "PullSecretUnusable",
            Self::Invalid(_) => "SourceInvalid",
            Self::Host(_) => "InstallFailed",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn persistent_failures_back_off_and_respect_retry_after() {
        let seconds = |error: FetchError, failures| {
            error.retry().map(|retry| retry.delay(failures).as_secs())
        };
        let missing = || FetchError::NotFound { url: String::new() };
        let tries_in_an_hour = (1..).scan(0, |sum, failures| {
            *sum += seconds(missing(), failures)?;
            (*sum < 3600).then_some(())
        });
        assert_eq!(tries_in_an_hour.count(), 6);
        assert!((3600..=4500).contains(&seconds(missing(), u32::MAX).unwrap()));
        assert!(seconds(FetchError::NeedsPath, 1) >= Some(3600));
        let throttled = |asked| FetchError::Throttled {
            url: String::new(),
            status: 429,
            retry_after: Some(asked),
        };
        assert!((600..=750).contains(&seconds(throttled(Duration::from_secs(600)), 1).unwrap()));
        assert!(seconds(throttled(Duration::MAX), 1) < Some(2 * 86_400));
        assert_eq!(
            seconds(
                FetchError::Unreachable {
                    url: String::new(),
                    cause: String::new()
                },
                9
            ),
            None
        );
    }
}
