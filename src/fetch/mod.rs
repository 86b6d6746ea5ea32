//! Getting one file from a web server or out of an OCI image.

mod archive;
mod login;
mod registry;
mod tls;
mod web;

use std::{path::Path, time::Duration};

pub use self::{
    login::Login,
    registry::{Reference, Registry},
    web::Web,
};
use crate::{
    api::HttpSource,
    host::{HostError, architecture, kubernetes_name},
};

/// The most that a driver or one of its files may hold, and an archive before and after it is expanded.
pub const FILE_CAP: u64 = 256 << 20;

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
    Throttled { url: String, status: u16, retry_after: Option<Duration> },
    #[error("{url} has the sha256 {found}, not {expected}: correct whichever is wrong")]
    Checksum { url: String, found: String, expected: String },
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
    #[error("the download is compressed with bzip2, which Flexor cannot read: use gzip, xz, zstd or zip")]
    Bzip2,
    #[error("cannot use the pull secret {name:?}: {cause}")]
    PullSecret { name: String, cause: String },
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Host(#[from] HostError),
}

/// When to repeat a fetch that would only fail again soon. Each try spends some of a registry's rate limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    /// Someone has to put it right on the server, perhaps in the next few seconds.
    Slowly,
    After(Duration),
}

const LONGEST_RETRY: Duration = Duration::from_secs(3600);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(86_400);

impl Retry {
    /// After so many failures in a row. The jitter keeps a fleet from returning all at once.
    pub fn delay(self, failures: u32) -> Duration {
        let slowly = Duration::from_secs(4_u64.saturating_pow(failures.saturating_sub(1))).min(LONGEST_RETRY);
        let least =
            if let Self::After(asked) = self { asked.min(LONGEST_RETRY_AFTER).max(slowly) } else { slowly };
        least.mul_f64(1.0 + fastrand::f64() / 4.0)
    }
}

impl FetchError {
    /// `None` for a failure that may pass by itself at any moment.
    pub fn retry(&self) -> Option<Retry> {
        match self {
            Self::Unreachable { .. } | Self::PullSecret { .. } | Self::Host(_) => None,
            Self::Throttled { retry_after, .. } => Some(retry_after.map_or(Retry::Slowly, Retry::After)),
            Self::NotFound { .. } | Self::Refused { .. } | Self::Checksum { .. } | Self::Invalid(_) => {
                Some(Retry::Slowly)
            }
            // The content is pinned by its hash, so only an edit of the FlexDriver helps, and that is tried at once.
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

/// `scratch` is a folder on disk for downloads, which never have names there.
pub async fn over_http(web: &Web, sources: &[HttpSource], scratch: &Path) -> Result<Vec<u8>, FetchError> {
    let is_own = |source: &&HttpSource| source.arch.as_deref().map(kubernetes_name) == Some(architecture());
    let Some(source) =
        sources.iter().find(is_own).or_else(|| sources.iter().find(|source| source.arch.is_none()))
    else {
        let offered =
            sources.iter().filter_map(|source| source.arch.as_deref()).collect::<Vec<_>>().join(", ");
        return Err(FetchError::Architecture { node: architecture(), offered });
    };
    let response = web::accepted(web.send(web.get(&source.url)).await?)?;
    let download = web::save(response, &source.sha256, FILE_CAP, scratch).await?;
    let path = source.path.clone();
    tokio::task::block_in_place(|| match path {
        Some(path) => archive::file_of_archive(download, &path),
        None => archive::whole(download),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_failure_is_tried_ever_more_rarely_and_never_before_the_server_allows() {
        let seconds =
            |error: FetchError, failures| error.retry().map(|retry| retry.delay(failures).as_secs());
        let missing = || FetchError::NotFound { url: String::new() };
        let tries_in_an_hour = (1..).scan(0, |sum, failures| {
            *sum += seconds(missing(), failures)?;
            (*sum < 3600).then_some(())
        });
        assert_eq!(tries_in_an_hour.count(), 6);
        assert!((3600..=4500).contains(&seconds(missing(), u32::MAX).unwrap()));
        assert!(seconds(FetchError::NeedsPath, 1) >= Some(3600));
        let throttled =
            |asked| FetchError::Throttled { url: String::new(), status: 429, retry_after: Some(asked) };
        assert!((600..=750).contains(&seconds(throttled(Duration::from_secs(600)), 1).unwrap()));
        assert!(seconds(throttled(Duration::MAX), 1) < Some(2 * 86_400));
        assert_eq!(seconds(FetchError::Unreachable { url: String::new(), cause: String::new() }, 9), None);
    }
}
