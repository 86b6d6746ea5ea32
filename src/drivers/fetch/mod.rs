//! Fetches one file from a web server or from an OCI image.

pub mod archive;
mod error;
mod login;
mod registry;
mod tls;
mod web;

use std::path::Path;

use flexor_api::HttpSource;

pub use self::{
    login::RegistryAuth,
    registry::{Reference, Registry},
    web::Web,
};
use crate::host::{architecture, kubernetes_name};

/// The size limit in bytes for a driver or one of its files. It also applies to an archive, both
/// before and after decompression.
pub const FILE_CAP: u64 = 256 << 20;

/// Downloads the source for this node's architecture. `scratch` is a folder on disk, in which
/// downloads are kept as unnamed temporary files.
pub async fn over_http(
    web: &Web,
    sources: &[HttpSource],
    scratch: &Path,
) -> Result<Vec<u8>, FetchError> {
    let matches_node =
        |source: &&HttpSource| source.arch.as_deref().map(kubernetes_name) == Some(architecture());
    let Some(source) = sources
        .iter()
        .find(matches_node)
        .or_else(|| sources.iter().find(|source| source.arch.is_none()))
    else {
        let offered = sources
            .iter()
            .filter_map(|source| source.arch.as_deref())
            .collect::<Vec<_>>()
            .join(", ");
        return Err(FetchError::Architecture {
            node: architecture(),
            offered,
        });
    };
    let response = web::check_status(web.send(web.get(&source.url)).await?)?;
    let download = web::save(response, &source.sha256, FILE_CAP, scratch).await?;
    let path = source.path.clone();
    tokio::task::block_in_place(|| match path {
        Some(path) => archive::file_of_archive(download, &path),
        None => archive::single_file(download),
    })
}

pub use self::error::{FetchError, Retry};
