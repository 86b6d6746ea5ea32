//! Pulls one file from an image in an OCI registry. Only the layers that the file depends on are
//! downloaded, each with a size limit and a digest check.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use flexor_api::ImageSource;
use reqwest::{RequestBuilder, Response, StatusCode, header};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    FetchError, Web,
    archive::{self, Layer},
    login::{DOCKER_HUB, RegistryAuth, host_and_path},
    web,
};
use crate::{
    host::{architecture, kubernetes_name},
    support::sha256_hex,
};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
/// The most manifests and indexes to read while searching for this node's manifest.
const MAX_MANIFESTS: usize = 32;
const DOCUMENT_CAP: u64 = 4 << 20;
const LAYER_CAP: u64 = 1 << 30;
const EXPANDED_LAYER_CAP: u64 = 4 << 30;

#[derive(Debug, PartialEq)]
pub struct Reference {
    host: String,
    repository: String,
    tag: String,
    pub digest: Option<String>,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self, FetchError> {
        let (named, digest) = text
            .split_once('@')
            .map_or((text, None), |(named, digest)| (named, Some(digest)));
        let (name, tag) = named
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .unwrap_or((named, "latest"));
        let (host, repository) = name
            .split_once('/')
            .filter(|(host, _)| host.contains(['.', ':']) || *host == "localhost")
            .unwrap_or((DOCKER_HUB, name));
        let is_word = |word: &str| {
            !word.is_empty()
                && word != ".."
                && word
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        if !(repository.split('/').all(is_word)
            && is_word(tag)
            && digest.is_none_or(|digest| hex_of(digest).is_ok()))
        {
            return Err(FetchError::Invalid(format!(
                "{text:?} is not an image reference: write registry/repository:tag, or end it in @sha256:<digest>"
            )));
        }
        let library = if host == DOCKER_HUB && !repository.contains('/') {
            "library/"
        } else {
            ""
        };
        Ok(Self {
            host: host.to_owned(),
            repository: format!("{library}{repository}"),
            tag: tag.to_owned(),
            digest: digest.map(str::to_owned),
        })
    }
}

fn hex_of(digest: &str) -> Result<&str, FetchError> {
    let hex = digest
        .strip_prefix("sha256:")
        .filter(|hex| hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
    hex.ok_or_else(|| FetchError::Invalid(format!("{digest:?} is not a sha256 digest")))
}

/// An index or an image's manifest, or the image's config.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Document {
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    layers: Vec<Descriptor>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Descriptor {
    digest: String,
    platform: Platform,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Platform {
    /// An image or an index entry may name no platform at all.
    fn may_run_here(&self) -> bool {
        ["linux", ""].contains(&&*self.os)
            && [architecture(), ""].contains(&kubernetes_name(&self.architecture))
    }

    /// Returns a sort key that puts the best platform first. An entry that names the architecture
    /// is preferred, and then the variant that most processors can run.
    fn rank(&self) -> (bool, &str) {
        (self.architecture.is_empty(), &self.variant)
    }
}

pub struct Registry {
    web: Web,
    reference: Reference,
    login: RegistryAuth,
    /// The repository's URL at each mirror, then at the registry itself.
    repositories: Vec<String>,
}

impl Registry {
    pub fn new(
        source: &ImageSource,
        login: RegistryAuth,
        environment: &BTreeMap<String, String>,
    ) -> Result<Self, FetchError> {
        let reference = Reference::parse(&source.reference)?;
        let own = if reference.host == DOCKER_HUB {
            "registry-1.docker.io"
        } else {
            &reference.host
        };
        let repository = |address: &str| {
            let (scheme, rest) = address.split_once("://").unwrap_or((
                if source.plain_http && address == own {
                    "http"
                } else {
                    "https"
                },
                address,
            ));
            let (host, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            let path: Vec<&str> = prefix
                .split('/')
                .filter(|name| !name.is_empty())
                .skip_while(|name| *name == "v2")
                .chain([&*reference.repository])
                .collect();
            format!("{scheme}://{host}/v2/{}", path.join("/"))
        };
        let repositories = source
            .mirrors
            .iter()
            .map(String::as_str)
            .chain([own])
            .map(repository)
            .collect();
        Ok(Self {
            web: Web::new(environment, source.ca_bundle.as_deref())?,
            reference,
            login,
            repositories,
        })
    }

    /// Returns the digest that the tag currently points to.
    pub async fn resolve(&self) -> Result<String, FetchError> {
        let response = self
            .get(&format!("manifests/{}", self.reference.tag))
            .await?;
        Ok(format!(
            "sha256:{}",
            sha256_hex(body(response, None).await?)
        ))
    }

    pub async fn file(&self, path: &str, scratch: &Path) -> Result<Vec<u8>, FetchError> {
        let mut layers = vec![];
        for layer in self.manifest().await?.layers.iter().rev() {
            let response = self
                .get(&format!("blobs/sha256:{}", hex_of(&layer.digest)?))
                .await?;
            let download = web::save(response, hex_of(&layer.digest)?, LAYER_CAP, scratch).await?;
            let found = tokio::task::block_in_place(|| {
                layers.push(Layer::index(download, EXPANDED_LAYER_CAP)?);
                archive::find(&layers, path)
            });
            if let Some(content) = found? {
                return Ok(content);
            }
        }
        Err(FetchError::PathMissing(path.to_owned()))
    }

    /// Finds the manifest for this node's platform. An index may list further indexes.
    async fn manifest(&self) -> Result<Document, FetchError> {
        let (mut pending, mut offered) = (
            vec![self.reference.digest.clone().unwrap_or_default()],
            BTreeSet::new(),
        );
        for _ in 0..MAX_MANIFESTS {
            let Some(digest) = pending.pop() else { break };
            let document: Document = self.document("manifests", &digest).await?;
            if let Some(config) = &document.config {
                let platform: Platform = self.document("blobs", &config.digest).await?;
                if platform.may_run_here() {
                    return Ok(document);
                }
                offered.insert(platform.architecture);
            }
            let (mut own, others): (Vec<_>, Vec<_>) = document
                .manifests
                .into_iter()
                .partition(|entry| entry.platform.may_run_here());
            own.sort_by(|a, b| a.platform.rank().cmp(&b.platform.rank()));
            pending.extend(own.into_iter().rev().map(|entry| entry.digest));
            offered.extend(
                others
                    .into_iter()
                    .filter(|entry| entry.platform.os == "linux")
                    .map(|entry| entry.platform.architecture),
            );
        }
        Err(FetchError::Architecture {
            node: architecture(),
            offered: Vec::from_iter(offered).join(", "),
        })
    }

    async fn document<T: DeserializeOwned>(
        &self,
        kind: &str,
        digest: &str,
    ) -> Result<T, FetchError> {
        let hex = hex_of(digest)?;
        let bytes = body(self.get(&format!("{kind}/{digest}")).await?, Some(hex)).await?;
        serde_json::from_slice(&bytes).map_err(|error| {
            FetchError::Invalid(format!("{digest} is not part of an image: {error}"))
        })
    }

    /// Gets `path` from the first mirror or registry that has it. If all fail, the first error is
    /// the most useful, because a cluster that uses a mirror often cannot reach the registry.
    async fn get(&self, path: &str) -> Result<Response, FetchError> {
        let mut first_error = None;
        for repository in &self.repositories {
            match self.get_from(repository, path).await {
                Ok(response) => return Ok(response),
                // A throttling error takes priority, because it decides how long the next attempt
                // has to wait.
                Err(error @ FetchError::Throttled { .. }) => first_error = Some(error),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error
            .unwrap_or_else(|| FetchError::Invalid("the image has no registry".to_owned())))
    }

    async fn get_from(&self, repository: &str, path: &str) -> Result<Response, FetchError> {
        let url = &format!("{repository}/{path}");
        let request = || self.web.get(url).header(header::ACCEPT, MANIFEST_TYPES);
        let logged_in = |request: RequestBuilder| match self.login.for_repository(repository) {
            Some((user, password)) => request.basic_auth(user, Some(password)),
            None => request,
        };
        let first = self.web.send(request()).await?;
        // After a redirect, the challenge may come from another host, which must not receive this
        // host's password.
        let is_challenged = first.status() == StatusCode::UNAUTHORIZED
            && host_and_path(first.url().as_str()).0 == host_and_path(url).0;
        let challenges = first
            .headers()
            .get(header::WWW_AUTHENTICATE)
            .and_then(|value| value.to_str().ok())
            .filter(|_| is_challenged);
        let Some(challenges) = challenges.and_then(|text| http_auth::parse_challenges(text).ok())
        else {
            return web::check_status(first);
        };
        let Some(bearer) = challenges
            .iter()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return web::check_status(self.web.send(logged_in(request())).await?);
        };
        let mut parameters: BTreeMap<&str, String> = bearer
            .params
            .iter()
            .map(|(name, value)| (*name, value.to_unescaped()))
            .collect();
        let realm = parameters.remove("realm").unwrap_or_default();
        parameters.retain(|name, _| ["service", "scope"].contains(name));
        let granted = web::check_status(
            self.web
                .send(logged_in(self.web.get(&realm).query(&parameters)))
                .await?,
        )?;
        let granted: serde_json::Value =
            serde_json::from_slice(&body(granted, None).await?).unwrap_or_default();
        let token = granted["token"]
            .as_str()
            .or(granted["access_token"].as_str())
            .unwrap_or_default();
        web::check_status(self.web.send(request().bearer_auth(token)).await?)
    }
}

async fn body(response: Response, sha256: Option<&str>) -> Result<Vec<u8>, FetchError> {
    let mut bytes = vec![];
    let keep = |chunk: &[u8]| {
        bytes.extend(chunk);
        Ok(())
    };
    web::receive(response, sha256, DOCUMENT_CAP, keep)
        .await
        .map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn references_and_mirrors_become_urls_as_in_a_container_runtime() {
        for (source, tag, expected) in [
            (
                json!({"reference": "busybox"}),
                "latest",
                "https://registry-1.docker.io/v2/library/busybox",
            ),
            (
                json!({"reference": "acme/driver:v1.2"}),
                "v1.2",
                "https://registry-1.docker.io/v2/acme/driver",
            ),
            (
                json!({"reference": "localhost:5000/a/b", "plainHTTP": true}),
                "latest",
                "http://localhost:5000/v2/a/b",
            ),
            (
                json!({"reference": "quay.io/a:1", "mirrors": ["near.example/cache/"]}),
                "1",
                "https://near.example/v2/cache/a",
            ),
            (
                json!({"reference": "quay.io/a:1", "mirrors": ["http://[::1]:80/v2"]}),
                "1",
                "http://[::1]:80/v2/a",
            ),
        ] {
            let mut source = source;
            source["path"] = "/d".into();
            let registry = Registry::new(
                &serde_json::from_value(source).unwrap(),
                RegistryAuth::default(),
                &BTreeMap::new(),
            )
            .unwrap();
            assert_eq!(
                (&*registry.reference.tag, &*registry.repositories[0]),
                (tag, expected)
            );
        }
        for text in [
            "",
            "a b",
            "https://quay.io/a",
            "quay.io/../a",
            "a:",
            "a@sha256:12",
            "a@latest",
        ] {
            assert!(Reference::parse(text).is_err(), "{text}");
        }
    }
}
