//! This file builds a client that reloads its credentials when their files change, because
//! certificates rotate and kubeconfigs are rewritten.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use http::{Request, Response, StatusCode};
use k8s_openapi::jiff::Timestamp;
use kube::{Client, Config, client::Body, config::Kubeconfig};
use tokio::sync::Mutex;
use tower::BoxError;

use super::{connections, exec_plugin};
use crate::{host::files::Fingerprint, support::describe};

pub const SERVICE_ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The time allowed for an exec plugin to run and for the response headers to arrive.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The minimum time between reloads of the credentials that a 401 response or an expiry causes.
const MIN_RELOAD_INTERVAL: Duration = Duration::from_secs(2);
/// A credential is renewed this long before it expires, since the node's clock may be behind the
/// server's.
const EXPIRY_MARGIN_SECONDS: i64 = 60;

#[derive(Clone, Debug)]
pub enum Credentials {
    /// The pod's own service account, read from this folder.
    ServiceAccount(PathBuf),
    /// The kubelet's kubeconfig. Its exec plugin runs with the kubelet's environment.
    Kubeconfig {
        path: Option<PathBuf>,
        environment: BTreeMap<String, String>,
    },
}

#[derive(Debug, thiserror::Error)]
enum CredentialsError {
    #[error(
        "the kubelet's kubeconfig was not found: pass --kubelet-kubeconfig to the agent, or install the \
             service-account-identity component"
    )]
    NoKubeconfig,
    #[error("cannot use the credentials in {}: {cause}", path.display())]
    Unusable { path: PathBuf, cause: String },
}

struct Session {
    client: Client,
    files: Vec<(PathBuf, Fingerprint)>,
    began: Instant,
    /// When the credential expires, if it came from an exec plugin.
    expiry: Option<Timestamp>,
}

impl Session {
    fn is_recent(&self) -> bool {
        self.began.elapsed() < MIN_RELOAD_INTERVAL
    }

    fn is_fresh(&self) -> bool {
        let is_near = |expiry: Timestamp| {
            expiry.as_second() - Timestamp::now().as_second() < EXPIRY_MARGIN_SECONDS
        };
        self.files
            .iter()
            .all(|(path, seen)| Fingerprint::of(path) == *seen)
            && (self.is_recent() || !self.expiry.is_some_and(is_near))
    }
}

impl Credentials {
    /// Nothing is read until the first request, so that the agent starts with or without
    /// credentials.
    pub fn client(self) -> Client {
        let shared = Arc::new((self, Mutex::new(None)));
        let service = tower::service_fn(move |request| {
            let shared = shared.clone();
            async move { shared.0.send(&shared.1, request).await }
        });
        Client::new(service, "default")
    }

    async fn send(
        &self,
        slot: &Mutex<Option<Session>>,
        request: Request<Body>,
    ) -> Result<Response<Body>, BoxError> {
        let attempt = async { Ok::<_, BoxError>(self.current(slot).await?.send(request).await?) };
        let outcome = tokio::time::timeout(REQUEST_TIMEOUT, attempt)
            .await
            .unwrap_or_else(|late| Err(late.into()));
        // Only a 401 response discards the session. An outage is no reason to run an exec plugin
        // again.
        if outcome
            .as_ref()
            .is_ok_and(|response| response.status() == StatusCode::UNAUTHORIZED)
        {
            slot.lock().await.take_if(|session| !session.is_recent());
        }
        outcome
    }

    /// Returns the current client, after reloading the credentials if needed. Running watches keep
    /// their old connection, and use the new client when they next resume.
    async fn current(&self, slot: &Mutex<Option<Session>>) -> Result<Client, BoxError> {
        let mut slot = slot.lock().await;
        if let Some(session) = slot.as_ref().filter(|session| session.is_fresh()) {
            return Ok(session.client.clone());
        }
        Ok(slot.insert(Box::pin(self.open()).await?).client.clone())
    }

    async fn open(&self) -> Result<Session, CredentialsError> {
        let (path, environment) = match self {
            Self::ServiceAccount(folder) => (folder, None),
            Self::Kubeconfig { path: None, .. } => return Err(CredentialsError::NoKubeconfig),
            Self::Kubeconfig {
                path: Some(path),
                environment,
            } => (path, Some(environment)),
        };
        let open = async {
            let mut files = vec![];
            let (config, expiry) = match environment {
                None => (service_account_config(path)?, None),
                Some(environment) => {
                    let mut config = kubelet_config(path, &mut files)?;
                    let expiry = exec_plugin::resolve(&mut config.auth_info, environment).await?;
                    (config, expiry)
                }
            };
            Ok(Session {
                client: connections::client(config)?,
                files,
                began: Instant::now(),
                expiry,
            })
        };
        open.await
            .map_err(|error: BoxError| CredentialsError::Unusable {
                path: path.clone(),
                cause: describe(&*error),
            })
    }
}

/// kube rereads the token and the CA certificate when they rotate.
fn service_account_config(folder: &Path) -> Result<Config, BoxError> {
    let variable =
        |name| std::env::var(name).map_err(|_| format!("{name} is not set: run this in a pod"));
    let (host, port) = (
        variable("KUBERNETES_SERVICE_HOST")?,
        variable("KUBERNETES_SERVICE_PORT")?,
    );
    let host = if host.contains(':') {
        format!("[{host}]")
    } else {
        host
    };
    let mut config = Config::new(format!("https://{host}:{port}").parse()?);
    let authorities = pem::parse_many(std::fs::read(folder.join("ca.crt"))?)?;
    config.root_cert = Some(
        authorities
            .into_iter()
            .map(pem::Pem::into_contents)
            .collect(),
    );
    config.root_cert_file = Some(folder.join("ca.crt"));
    config.auth_info.token_file = Some(folder.join("token").to_string_lossy().into_owned());
    Ok(config)
}

fn kubelet_config(
    path: &Path,
    files: &mut Vec<(PathBuf, Fingerprint)>,
) -> Result<Config, BoxError> {
    // Each fingerprint is taken before its file is read, so that a change in between is seen next
    // time.
    let mut track_file = |path: &Path| files.push((path.to_owned(), Fingerprint::of(path)));
    track_file(path);
    // The parser's message would quote the file, which may hold a key.
    let kubeconfig = Kubeconfig::read_from(path).map_err(|error| match error {
        kube::config::KubeconfigError::ReadConfig(cause, _) => cause.to_string(),
        _ => "it is not a valid kubeconfig".to_owned(),
    })?;
    let clusters = || {
        kubeconfig
            .clusters
            .iter()
            .filter_map(|named| named.cluster.as_ref())
    };
    clusters()
        .filter_map(|cluster| cluster.certificate_authority.as_ref())
        .for_each(|file| track_file(Path::new(file)));
    let names_a_proxy = clusters().any(|cluster| {
        cluster
            .proxy_url
            .as_ref()
            .is_some_and(|url| !url.is_empty())
    });
    let mut config = Config::try_from(kubeconfig)?;
    // kube uses HTTPS_PROXY if the kubeconfig names no proxy, but the agent has that variable only
    // for downloads.
    config.proxy_url.take_if(|_| !names_a_proxy);
    let user = &config.auth_info;
    user.client_certificate
        .iter()
        .chain(&user.client_key)
        .for_each(|file| track_file(Path::new(file)));
    Ok(config)
}
