//! Reads the credentials in a pull secret, and chooses the ones for a repository by the same rules
//! as the kubelet.

use base64::{Engine, prelude::BASE64_STANDARD};
use flexor_api::ImageSource;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use super::FetchError;
use crate::cluster::call;

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Default)]
pub struct RegistryAuth(Vec<Entry>);

struct Entry {
    /// A host pattern. Each of its dot-separated parts may contain `*`.
    host: String,
    path: String,
    user: String,
    password: String,
}

/// Splits a URL or a pull secret's key into its host and its path. The path excludes the API
/// version.
pub fn host_and_path(address: &str) -> (&str, &str) {
    let rest = address.split_once("://").map_or(address, |(_, rest)| rest);
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let path = path.trim_end_matches('/');
    let without_version = |version| {
        path.strip_prefix(version)
            .filter(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    let path = ["v1", "v2"]
        .into_iter()
        .find_map(without_version)
        .unwrap_or(path)
        .trim_start_matches('/');
    (
        if matches!(host, "index.docker.io" | "registry-1.docker.io") {
            DOCKER_HUB
        } else {
            host
        },
        path,
    )
}

impl RegistryAuth {
    pub async fn read(
        client: &Client,
        namespace: &str,
        source: &ImageSource,
    ) -> Result<Self, FetchError> {
        let Some(name) = &source.pull_secret else {
            return Ok(Self::default());
        };
        let unusable = |cause: String| FetchError::PullSecret {
            name: name.clone(),
            cause,
        };
        let ungranted = || {
            format!(
                "let the ServiceAccounts flexor-agent and flexor-controller get it, with a Role in {namespace} that \
                 names it"
            )
        };
        let secret = call(Api::<Secret>::namespaced(client.clone(), namespace).get(name))
            .await
            .map_err(|error| {
                unusable(if error.code() == Some(403) {
                    ungranted()
                } else {
                    error.to_string()
                })
            })?;
        let config = secret.data.unwrap_or_default().remove(".dockerconfigjson");
        config
            .and_then(|config| Self::parse(&config.0))
            .ok_or_else(|| unusable("it holds no .dockerconfigjson: make it with kubectl create secret docker-registry".to_owned()))
    }

    fn parse(config: &[u8]) -> Option<Self> {
        let config: serde_json::Value = serde_json::from_slice(config).ok()?;
        let entry = |(address, entry): (&String, &serde_json::Value)| {
            let joined = entry["auth"]
                .as_str()
                .and_then(|auth| String::from_utf8(BASE64_STANDARD.decode(auth).ok()?).ok());
            let (user, password) = joined
                .as_deref()
                .and_then(|joined| joined.split_once(':'))
                .or(entry["username"].as_str().zip(entry["password"].as_str()))?;
            let (host, path) = host_and_path(address);
            Some(Entry {
                host: host.into(),
                path: path.into(),
                user: user.into(),
                password: password.into(),
            })
        };
        Some(Self(
            config["auths"]
                .as_object()?
                .iter()
                .filter_map(entry)
                .collect(),
        ))
    }

    /// Returns the user and password for a repository's URL. The entry with the longest path wins.
    /// In a tie, a host without `*` wins.
    pub fn for_repository(&self, url: &str) -> Option<(&str, &str)> {
        let (host, path) = host_and_path(url);
        let matching = self
            .0
            .iter()
            .filter(|entry| path.starts_with(&entry.path) && host_matches(&entry.host, host));
        let best = matching.max_by_key(|entry| (entry.path.len(), !entry.host.contains('*')))?;
        Some((&best.user, &best.password))
    }
}

/// The ports must be equal, and a `*` never matches a dot.
fn host_matches(pattern: &str, host: &str) -> bool {
    let [(pattern, wanted_port), (host, port)] =
        [pattern, host].map(|own| own.rsplit_once(':').unwrap_or((own, "")));
    wanted_port == port
        && pattern.split('.').count() == host.split('.').count()
        && pattern
            .split('.')
            .zip(host.split('.'))
            .all(|(pattern, part)| part_matches(pattern, part))
}

fn part_matches(pattern: &str, part: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == part;
    };
    let ends = |after: &str| {
        (0..=after.len())
            .filter_map(|at| after.get(at..))
            .any(|end| part_matches(rest, end))
    };
    part.strip_prefix(start).is_some_and(ends)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_repository_gets_the_most_specific_credentials_of_its_own_registry() {
        let user = |name: &str| json!({"username": name, "password": "p"});
        let auths = json!({
            "https://index.docker.io/v1/": {"auth": BASE64_STANDARD.encode("hub:p:w")},
            "a.example:5000": user("port"),
            "a.example": user("host"),
            "a.example/team": user("team"),
            "https://a.example/v2/team/app/": user("app"),
            "*.example": user("any"),
            "eu-*.b.example": user("region"),
        });
        let login = RegistryAuth::parse(json!({"auths": auths}).to_string().as_bytes()).unwrap();
        assert_eq!(
            login.for_repository("https://registry-1.docker.io/v2/library/a"),
            Some(("hub", "p:w"))
        );
        for (repository, expected) in [
            ("a.example:5000/v2/x", Some("port")),
            ("a.example/v2/x", Some("host")),
            ("a.example/v2/team/x", Some("team")),
            ("a.example/v2/team/app", Some("app")),
            ("c.example/v2/team/x", Some("any")),
            ("eu-1.b.example/v2/x", Some("region")),
            ("us-1.b.example/v2/x", None),
            ("c.example:5000/v2/x", None),
            ("a.example.org/v2/x", None),
        ] {
            assert_eq!(
                login
                    .for_repository(&format!("https://{repository}"))
                    .map(|(user, _)| user),
                expected,
                "{repository}"
            );
        }
    }
}
