//! Connects to the API server with kubectl's flags, and reads from it.

use std::{
    env,
    fmt::Debug,
    path::{Path, PathBuf},
    time::Duration,
};

use k8s_openapi::{api::rbac::v1::ClusterRoleBinding, jiff::SignedDuration};
use kube::{
    Api, Client, Config, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::de::DeserializeOwned;

use crate::{error::Error, output::warn};

const PAGE_SIZE: u32 = 500;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The namespace [default: that of the context]
    #[arg(long, short, global = true)]
    namespace: Option<String>,
    /// The kubeconfig file [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig's cluster
    #[arg(long, global = true)]
    cluster: Option<String>,
    /// The kubeconfig's user
    #[arg(long, global = true)]
    user: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    as_user: Option<String>,
    /// A group to impersonate. It can be repeated
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,
    /// How long to wait for the API server. 0 is for ever
    #[arg(long, global = true, default_value = "1m", value_name = "TIME", value_parser = timeout)]
    request_timeout: Duration,
    /// How long to wait for the next agent's answer
    #[arg(long, global = true, default_value = "10s", value_name = "TIME", value_parser = timeout)]
    answer_timeout: Duration,
}

#[derive(clap::Args)]
pub struct DryRun {
    /// Have the API server check the change, and do not make it
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "server", value_parser = ["none", "client", "server"])]
    dry_run: Option<String>,
}

impl DryRun {
    pub fn is_set(&self) -> bool {
        self.dry_run.as_ref().is_some_and(|kind| kind != "none")
    }
}

/// Reads a time such as `90`, `30s` or `1m30s`.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let with_unit = || text.parse::<SignedDuration>().ok()?.try_into().ok();
    (text
        .parse::<u32>()
        .ok()
        .map(|seconds| Duration::from_secs(seconds.into())))
    .or_else(with_unit)
    .ok_or("write a time such as 30s or 5m")
}

/// Like [`duration`], but 0 means no limit.
pub fn timeout(text: &str) -> Result<Duration, &'static str> {
    duration(text).map(|time| if time.is_zero() { Duration::MAX } else { time })
}

/// A kind that has a Rust type.
pub trait Kind: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned> Kind for K {}

pub struct Cluster {
    pub client: Client,
    pub namespace: String,
    pub answer_timeout: Duration,
    request_timeout: Duration,
    config: Config,
}

impl Cluster {
    pub async fn connect(flags: &Connection) -> Result<Self, Error> {
        let unusable = |error: &dyn std::error::Error| Error::Config(error.to_string());
        let options = KubeConfigOptions {
            context: flags.context.clone(),
            cluster: flags.cluster.clone(),
            user: flags.user.clone(),
        };
        let mut config = match read_kubeconfig(flags.kubeconfig.as_deref())? {
            Some(file) => Config::from_custom_kubeconfig(file, &options)
                .await
                .map_err(|error| unusable(&error))?,
            None => (Config::incluster().ok())
                .filter(|_| {
                    options.context.is_none() && options.cluster.is_none() && options.user.is_none()
                })
                .ok_or_else(|| {
                    Error::Config(
                        "~/.kube/config does not exist: set KUBECONFIG, or pass --kubeconfig"
                            .to_owned(),
                    )
                })?,
        };
        config.auth_info.impersonate = flags.as_user.clone().or(config.auth_info.impersonate);
        if !flags.as_group.is_empty() {
            config.auth_info.impersonate_groups = Some(flags.as_group.clone());
        }
        Ok(Self {
            namespace: (flags.namespace.clone().filter(|name| !name.is_empty()))
                .unwrap_or_else(|| config.default_namespace.clone()),
            client: config
                .clone()
                .try_into()
                .map_err(|error| unusable(&error))?,
            answer_timeout: flags.answer_timeout,
            request_timeout: flags.request_timeout,
            config,
        })
    }

    /// The usual client repeats a request that gets 429, which is also how a disruption budget refuses.
    pub fn client_without_retries(&self) -> Result<Client, Error> {
        let mut config = self.config.clone();
        config.default_retry = false;
        Ok(config.try_into()?)
    }

    pub async fn call<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Error> {
        Ok(tokio::time::timeout(self.request_timeout, request)
            .await
            .map_err(|_| Error::RequestTimeout)??)
    }

    pub fn api(&self, kind: &ApiResource, namespace: Option<&str>) -> Api<DynamicObject> {
        match namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, kind),
            None => Api::all_with(self.client.clone(), kind),
        }
    }

    pub async fn find<K: Kind>(
        &self,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<K>, Error> {
        let api = self.api(&ApiResource::erase::<K>(&()), namespace);
        self.call(api.get_opt(name)).await?.map(decode).transpose()
    }

    pub async fn get<K: Kind>(&self, namespace: Option<&str>, name: &str) -> Result<K, Error> {
        let found = self.find(namespace, name).await?;
        found.ok_or_else(|| not_found(&K::kind(&()), namespace, name))
    }

    /// An object that cannot be decoded gives a warning, and does not hide the others.
    pub async fn list<K: Kind>(&self, namespace: Option<&str>) -> Result<Vec<K>, Error> {
        self.list_as(&ApiResource::erase::<K>(&()), namespace).await
    }

    pub async fn list_as<T: DeserializeOwned>(
        &self,
        kind: &ApiResource,
        namespace: Option<&str>,
    ) -> Result<Vec<T>, Error> {
        let api = self.api(kind, namespace);
        let (mut all, mut parameters) = (vec![], ListParams::default().limit(PAGE_SIZE));
        loop {
            let page = match self.call(api.list(&parameters)).await {
                Err(error) if error.is_not_found() => {
                    return Err(Error::NotInstalled(kind.plural.clone()));
                }
                page => page?,
            };
            for object in page.items {
                let name = object.name_any();
                match decode(object) {
                    Ok(object) => all.push(object),
                    Err(error) => warn(&format!("the {} {name} is left out: {error}", kind.kind)),
                }
            }
            parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Returns the namespace that Flexor runs in.
    pub async fn own_namespace(&self) -> Result<String, Error> {
        let binding = self
            .find::<ClusterRoleBinding>(None, "flexor-agent")
            .await?;
        (binding.and_then(|binding| binding.subjects?.into_iter().next()?.namespace))
            .ok_or_else(|| Error::NotInstalled("ClusterRoleBinding flexor-agent".to_owned()))
    }
}

/// Returns `None` only if no file is named and the default one does not exist. After any other fault, a pod's own
/// cluster must not stand in for the one that was meant.
fn read_kubeconfig(flag: Option<&Path>) -> Result<Option<Kubeconfig>, Error> {
    let list = env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
    let files = match (flag, &list) {
        (Some(file), _) => vec![file.to_owned()],
        (None, Some(list)) => env::split_paths(list).collect(),
        (None, None) => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    };
    let mut merged: Option<Kubeconfig> = None;
    // Like kubectl, this skips the missing files of a list.
    for file in files
        .iter()
        .filter(|file| !matches!(file.try_exists(), Ok(false)))
    {
        let merge = |next| merged.take().unwrap_or_default().merge(next);
        let outcome = Kubeconfig::read_from(file).and_then(merge);
        merged =
            Some(outcome.map_err(|error| Error::Config(format!("{}: {error}", file.display())))?);
    }
    match merged.is_none() && (flag.is_some() || list.is_some()) {
        true => Err(Error::Config(format!(
            "no file of {files:?} exists: correct KUBECONFIG or --kubeconfig"
        ))),
        false => Ok(merged),
    }
}

pub fn not_found(kind: &str, namespace: Option<&str>, name: &str) -> Error {
    let place = namespace.map(|namespace| format!(" in the namespace {namespace}"));
    Error::NotFound(format!("the {kind} {name:?}{}", place.unwrap_or_default()))
}

fn decode<K: DeserializeOwned>(object: DynamicObject) -> Result<K, Error> {
    Ok(serde_json::from_value(serde_json::to_value(object)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_kubectl_reads_them() {
        for (text, seconds) in [("90", 90), ("0", 0), ("0s", 0), ("1m30s", 90), ("2h", 7200)] {
            assert_eq!(duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        assert_eq!(timeout("0"), Ok(Duration::MAX));
        assert!(
            ["", "soon", "-5s"]
                .iter()
                .all(|text| duration(text).is_err())
        );
    }
}
