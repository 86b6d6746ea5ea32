//! Getting one file from a web server or out of an OCI image.

mod archive;
mod registry;
mod web;

use std::path::Path;

pub use self::{
    registry::{Login, Reference, Registry},
    web::Web,
};
use crate::{
    api::HttpSource,
    host::{HostError, architecture, kubernetes_name},
};

/// The most that a driver or one of its files may hold, and a .tar.gz before and after it is expanded.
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
    #[error("the download is a compressed archive: set path to the file in it")]
    NeedsPath,
    #[error("cannot use the pull secret {name:?}: {cause}")]
    PullSecret { name: String, cause: String },
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Host(#[from] HostError),
}

impl FetchError {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NotFound { .. } => "SourceNotFound",
            Self::Refused { .. } => "CredentialsRefused",
            Self::Unreachable { .. } => "SourceUnreachable",
            Self::Checksum { .. } => "ChecksumMismatch",
            Self::TooLarge { .. } => "SourceTooLarge",
            Self::Architecture { .. } => "ArchitectureMissing",
            Self::PathMissing(_) => "PathMissing",
            Self::Escapes(_) => "ArchiveUnsafe",
            Self::Unpack(_) | Self::NeedsPath => "ArchiveInvalid",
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
