//! Bringing a revision into the store and probing it there, where the kubelet cannot see it.

use std::{path::PathBuf, sync::Arc, time::Duration};

use k8s_openapi::api::apps::v1::ControllerRevision;
use kube::Api;
use tokio::task::block_in_place;

use super::Installer;
use crate::{
    api::{Capabilities, DriverName, KubeletPlugin, Origin, Problem, Revision, revision_object_name},
    cluster::{ApiError, call},
    fetch::{self, FetchError, Login, Registry, Retry, Web},
    flex::{
        driver::{Caller, Driver},
        preflight::{self, ProbeError},
    },
    host::{HostError, content::Content},
};

/// All of any script, and the headers of a binary.
const INSPECTED_BYTES: u64 = 1 << 20;

pub struct Failure {
    pub problem: Problem,
    /// For a failure that asking again soon would not mend.
    pub retry: Option<Retry>,
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self { problem, retry: None }
    }
}

#[derive(Debug, thiserror::Error)]
enum StageError {
    #[error("cannot read the ControllerRevision {name}: {cause}")]
    Unreadable { name: String, cause: ApiError },
    #[error(
        "the ControllerRevision {0} does not match its hash, or is from a newer Flexor: upgrade the agent, or delete it \
             so that the controller makes it again"
    )]
    Altered(String),
    #[error("the driver is declared preinstalled, but {} cannot be read: run its installer on this node", .0.display())]
    NotInstalled(PathBuf),
    #[error(transparent)]
    Fetch(#[from] FetchError),
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Probe(#[from] ProbeError),
}

impl Installer {
    pub(super) async fn stage(
        self: Arc<Self>,
        driver: DriverName,
        resource: String,
        id: String,
        timeout: Duration,
    ) -> Result<Capabilities, Failure> {
        let staged = async {
            let revision = match self.store.load(&id) {
                Some(stored) => stored,
                None => self.download(&resource, &id).await?,
            };
            block_in_place(|| self.store.ensure(&revision, &self.plugin_folder.executable(&driver)))?;
            for (name, origin) in revision.parts() {
                if block_in_place(|| self.store.content(&revision, name)).is_none() {
                    let content = self.fetch(origin, &driver).await?;
                    block_in_place(|| self.store.put_fetched(&id, &driver, name, &content))?;
                }
            }
            self.store.gather_written(&driver)?;
            for siblings in [self.store.written_by(&driver), self.plugin_folder.folder(&driver)] {
                self.store.link_siblings(&id, &driver, &siblings)?;
            }
            Ok(self.probe(&revision, timeout).await?)
        };
        staged.await.map_err(|error: StageError| {
            let reason = match &error {
                StageError::Unreadable { .. } | StageError::Altered(_) => "RevisionUnreadable",
                StageError::NotInstalled(_) => "NotInstalled",
                StageError::Fetch(error) => error.reason(),
                StageError::Host(_) => "InstallFailed",
                StageError::Probe(error) => error.reason(),
            };
            let retry = if let StageError::Fetch(error) = &error { error.retry() } else { None };
            Failure { problem: Problem::new(reason, error), retry }
        })
    }

    async fn download(&self, resource: &str, id: &str) -> Result<Revision, StageError> {
        let name = revision_object_name(resource, id);
        let api = Api::<ControllerRevision>::namespaced(self.client.clone(), &self.namespace);
        let object = call(api.get(&name))
            .await
            .map_err(|cause| StageError::Unreadable { name: name.clone(), cause })?;
        let revision = object.data.and_then(|data| serde_json::from_value::<Revision>(data.0).ok());
        revision.filter(|revision| revision.id() == id).ok_or(StageError::Altered(name))
    }

    async fn fetch(&self, origin: &Origin, driver: &DriverName) -> Result<Content, StageError> {
        let (environment, scratch) = (self.runner.environment(), &self.store.0);
        Ok(match (origin, block_in_place(|| self.store.fetched_before(origin))) {
            (Origin::Inline(_) | Origin::Preinstalled {}, _) => {
                return Err(StageError::NotInstalled(self.plugin_folder.executable(driver)));
            }
            (_, Some(content)) => content,
            (Origin::Http(sources), None) => {
                Content::Bytes(fetch::over_http(&Web::new(environment, None)?, sources, scratch).await?)
            }
            (Origin::Image(source), None) => {
                let login = Login::read(&self.client, &self.namespace, source).await?;
                Content::Bytes(Registry::new(source, login, environment)?.file(&source.path, scratch).await?)
            }
        })
    }

    async fn probe(&self, revision: &Revision, timeout: Duration) -> Result<Capabilities, ProbeError> {
        let id = revision.id();
        let (executable, runner) = self
            .store
            .program(&id, &revision.driver, &self.runner)
            .unwrap_or_else(|| (Default::default(), self.runner.clone()));
        let start = || self.store.content(revision, revision.driver.file())?.start(INSPECTED_BYTES).ok();
        let content = block_in_place(start).unwrap_or_default();
        let driver = Driver {
            name: revision.driver.clone(),
            executable,
            capabilities: Capabilities::default(),
            timeout,
            verify_mount: true,
            runner,
            observer: None,
        };
        let caller = Caller {
            driver,
            lock: self.volumes.layout().call_lock(&format!("init {id}")),
            redactor: Default::default(),
            namespace: String::new(),
        };
        let reply = preflight::probe(&caller, &content, &revision.requires).await?;
        // Under Supervised too, since deletionPolicy: Retain puts the driver in the shim's place.
        if reply.has_null_capabilities && revision.kubelet_plugin != KubeletPlugin::None {
            return Err(ProbeError::NullCapabilities);
        }
        Ok(reply.capabilities)
    }
}
