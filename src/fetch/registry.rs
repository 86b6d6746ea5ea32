//! Pulling from an OCI registry: only the layers that the wanted file depends on, each capped and checked.

use std::{collections::BTreeMap, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use reqwest::{RequestBuilder, Response, StatusCode, header};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    FetchError, Web, architecture,
    archive::{self, Layer},
    web,
};
use crate::{api::ImageSource, cluster::call, support::sha256_hex};

const DOCKER_HUB: &str = "docker.io";
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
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
        let (named, digest) =
            text.split_once('@').map_or((text, None), |(named, digest)| (named, Some(digest)));
        let (name, tag) =
            named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((named, "latest"));
        let (host, repository) = name
            .split_once('/')
            .filter(|(host, _)| host.contains(['.', ':']) || *host == "localhost")
            .unwrap_or((DOCKER_HUB, name));
        let is_word = |word: &str| {
            !word.is_empty()
                && word != ".."
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        if !(repository.split('/').all(is_word)
            && is_word(tag)
            && digest.is_none_or(|digest| hex_of(digest).is_ok()))
        {
            return Err(FetchError::Invalid(format!(
                "{text:?} is not an image reference: write registry/repository:tag, or end it in @sha256:<digest>"
            )));
        }
        let library = if host == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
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

/// A pull secret's users and passwords, by registry.
#[derive(Default)]
pub struct Login(BTreeMap<String, (String, String)>);

fn host_of(address: &str) -> &str {
    match address.split_once("://").map_or(address, |(_, rest)| rest).split('/').next().unwrap_or_default() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB,
        host => host,
    }
}

impl Login {
    pub async fn read(client: &Client, namespace: &str, source: &ImageSource) -> Result<Self, FetchError> {
        let Some(name) = &source.pull_secret else { return Ok(Self::default()) };
        let unusable = |cause: String| FetchError::PullSecret { name: name.clone(), cause };
        let secret = call(Api::<Secret>::namespaced(client.clone(), namespace).get(name)).await.map_err(|error| match error.code() {
            Some(403) => unusable(format!("let the ServiceAccounts flexor-agent and flexor-controller get it, with a Role in {namespace} that names it")),
            _ => unusable(error.to_string()),
        })?;
        let config = secret
            .data
            .unwrap_or_default()
            .remove(".dockerconfigjson")
            .and_then(|config| Self::parse(&config.0));
        config.ok_or_else(|| {
            unusable(
                "it holds no .dockerconfigjson: make it with kubectl create secret docker-registry"
                    .to_owned(),
            )
        })
    }

    fn parse(config: &[u8]) -> Option<Self> {
        let config: serde_json::Value = serde_json::from_slice(config).ok()?;
        let login = |(address, entry): (&String, &serde_json::Value)| {
            let joined = entry["auth"]
                .as_str()
                .and_then(|auth| String::from_utf8(BASE64_STANDARD.decode(auth).ok()?).ok());
            let (user, password) = joined
                .as_deref()
                .and_then(|joined| joined.split_once(':'))
                .or(entry["username"].as_str().zip(entry["password"].as_str()))?;
            Some((host_of(address).to_owned(), (user.to_owned(), password.to_owned())))
        };
        Some(Self(config["auths"].as_object()?.iter().filter_map(login).collect()))
    }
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
}

pub struct Registry {
    web: Web,
    reference: Reference,
    login: Login,
    /// The repository's URL at each mirror, then at the registry itself.
    repositories: Vec<String>,
}

impl Registry {
    pub fn new(
        source: &ImageSource,
        login: Login,
        environment: &BTreeMap<String, String>,
    ) -> Result<Self, FetchError> {
        let reference = Reference::parse(&source.reference)?;
        let own = if reference.host == DOCKER_HUB { "registry-1.docker.io" } else { &reference.host };
        let repository = |address: &str| {
            let (scheme, rest) = address
                .split_once("://")
                .unwrap_or((if source.plain_http && address == own { "http" } else { "https" }, address));
            let (host, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            let path: Vec<&str> = prefix
                .split('/')
                .filter(|name| !name.is_empty())
                .skip_while(|name| *name == "v2")
                .chain([&*reference.repository])
                .collect();
            format!("{scheme}://{host}/v2/{}", path.join("/"))
        };
        let repositories = source.mirrors.iter().map(String::as_str).chain([own]).map(repository).collect();
        Ok(Self { web: Web::new(environment, source.ca_bundle.as_deref())?, reference, login, repositories })
    }

    /// The digest that the tag has now.
    pub async fn resolve(&self) -> Result<String, FetchError> {
        let response = self.get(&format!("manifests/{}", self.reference.tag)).await?;
        Ok(format!("sha256:{}", sha256_hex(body(response, None).await?)))
    }

    pub async fn file(&self, path: &str, scratch: &Path) -> Result<Vec<u8>, FetchError> {
        let mut layers = vec![];
        for layer in self.manifest().await?.layers.iter().rev() {
            let response = self.get(&format!("blobs/sha256:{}", hex_of(&layer.digest)?)).await?;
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

    /// The manifest for this node's architecture.
    async fn manifest(&self) -> Result<Document, FetchError> {
        let top: Document =
            self.document("manifests", self.reference.digest.as_deref().unwrap_or_default()).await?;
        let lacking = |offered: Vec<&str>| FetchError::Architecture {
            node: architecture(),
            offered: offered.join(", "),
        };
        if let Some(config) = &top.config {
            let Platform { architecture: built_for, .. } = self.document("blobs", &config.digest).await?;
            return if [architecture(), ""].contains(&&*built_for) {
                Ok(top)
            } else {
                Err(lacking(vec![&built_for]))
            };
        }
        let for_linux = || top.manifests.iter().filter(|entry| entry.platform.os == "linux");
        match for_linux().find(|entry| entry.platform.architecture == architecture()) {
            Some(own) => self.document("manifests", &own.digest).await,
            None => Err(lacking(for_linux().map(|entry| &*entry.platform.architecture).collect())),
        }
    }

    async fn document<T: DeserializeOwned>(&self, kind: &str, digest: &str) -> Result<T, FetchError> {
        let hex = hex_of(digest)?;
        let bytes = body(self.get(&format!("{kind}/{digest}")).await?, Some(hex)).await?;
        serde_json::from_slice(&bytes)
            .map_err(|error| FetchError::Invalid(format!("{digest} is not part of an image: {error}")))
    }

    /// From the first place that has it. Of the errors, the first says most: with a mirror, the registry is often out of reach.
    async fn get(&self, path: &str) -> Result<Response, FetchError> {
        let mut first_error = None;
        for repository in &self.repositories {
            match self.get_from(&format!("{repository}/{path}")).await {
                Ok(response) => return Ok(response),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or_else(|| FetchError::Invalid("the image has no registry".to_owned())))
    }

    async fn get_from(&self, url: &str) -> Result<Response, FetchError> {
        let request = || self.web.get(url).header(header::ACCEPT, MANIFEST_TYPES);
        let logged_in = |request: RequestBuilder| match self.login.0.get(host_of(url)) {
            Some((user, password)) => request.basic_auth(user, Some(password)),
            None => request,
        };
        let first = self.web.send(request()).await?;
        // After a redirect the challenge would be another host's, which must not be given this one's password.
        let is_challenged =
            first.status() == StatusCode::UNAUTHORIZED && host_of(first.url().as_str()) == host_of(url);
        let challenges = first
            .headers()
            .get(header::WWW_AUTHENTICATE)
            .and_then(|value| value.to_str().ok())
            .filter(|_| is_challenged);
        let Some(challenges) = challenges.and_then(|text| http_auth::parse_challenges(text).ok()) else {
            return web::accepted(first);
        };
        let Some(bearer) =
            challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return web::accepted(self.web.send(logged_in(request())).await?);
        };
        let mut parameters: BTreeMap<&str, String> =
            bearer.params.iter().map(|(name, value)| (*name, value.to_unescaped())).collect();
        let realm = parameters.remove("realm").unwrap_or_default();
        parameters.retain(|name, _| ["service", "scope"].contains(name));
        let granted =
            web::accepted(self.web.send(logged_in(self.web.get(&realm).query(&parameters))).await?)?;
        let granted: serde_json::Value =
            serde_json::from_slice(&body(granted, None).await?).unwrap_or_default();
        let token = granted["token"].as_str().or(granted["access_token"].as_str()).unwrap_or_default();
        web::accepted(self.web.send(request().bearer_auth(token)).await?)
    }
}

async fn body(response: Response, sha256: Option<&str>) -> Result<Vec<u8>, FetchError> {
    let mut bytes = vec![];
    let keep = |chunk: &[u8]| {
        bytes.extend(chunk);
        Ok(())
    };
    web::receive(response, sha256, DOCUMENT_CAP, keep).await.map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn references_and_mirrors_become_urls_as_in_a_container_runtime() {
        for (source, tag, expected) in [
            (json!({"reference": "busybox"}), "latest", "https://registry-1.docker.io/v2/library/busybox"),
            (json!({"reference": "acme/driver:v1.2"}), "v1.2", "https://registry-1.docker.io/v2/acme/driver"),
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
            let registry =
                Registry::new(&serde_json::from_value(source).unwrap(), Login::default(), &BTreeMap::new())
                    .unwrap();
            assert_eq!((&*registry.reference.tag, &*registry.repositories[0]), (tag, expected));
        }
        for text in ["", "a b", "https://quay.io/a", "quay.io/../a", "a:", "a@sha256:12", "a@latest"] {
            assert!(Reference::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_login_is_read_in_either_form_and_kept_to_its_registry() {
        let config = json!({"auths": {"https://index.docker.io/v1/": {"auth": BASE64_STANDARD.encode("me:p:w")}, "a.example:5000": {"username": "u", "password": "p"}}});
        let Login(logins) = Login::parse(config.to_string().as_bytes()).unwrap();
        assert_eq!(logins[host_of("https://registry-1.docker.io/v2/a")], ("me".into(), "p:w".into()));
        assert_eq!(logins.keys().collect::<Vec<_>>(), ["a.example:5000", "docker.io"]);
    }
}
