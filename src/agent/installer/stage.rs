//! Bringing a revision into the store and probing it there, where the kubelet cannot see it.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::apps::v1::ControllerRevision;
use kube::Api;

use super::Installer;
use crate::{
    api::{Capabilities, DriverName, Problem, Revision, revision_object_name},
    cluster::{ApiError, call},
    flex::{
        driver::{Caller, Driver},
        preflight::{self, ProbeError},
    },
    host::{HostError, off_thread},
};

#[derive(Debug, thiserror::Error)]
enum StageError {
    #[error("cannot read the ControllerRevision {name}: {cause}")]
    Unreadable { name: String, cause: ApiError },
    #[error(
        "the ControllerRevision {0} does not match its hash, or is from a newer Flexor: upgrade the agent, or delete it \
             so that the controller makes it again"
    )]
    Altered(String),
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
    ) -> Result<Capabilities, Problem> {
        let staged = async {
            let revision = match self.store.load(&id) {
                Some(stored) => stored,
                None => self.download(&resource, &id).await?,
            };
            let (store, siblings, id) = (self.store.clone(), self.plugin_folder.folder(&driver), id.clone());
            let revision = off_thread(move || {
                store.ensure(&revision)?;
                store.link_siblings(&id, &revision.driver, &siblings).map(|()| revision)
            });
            Ok(self.probe(&revision.await?, timeout).await?)
        };
        staged.await.map_err(|error: StageError| {
            let reason = match &error {
                StageError::Unreadable { .. } | StageError::Altered(_) => "RevisionUnreadable",
                StageError::Host(_) => "InstallFailed",
                StageError::Probe(error) => error.reason(),
            };
            Problem::new(reason, error)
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

    async fn probe(&self, revision: &Revision, timeout: Duration) -> Result<Capabilities, ProbeError> {
        let id = revision.id();
        let driver = Driver {
            name: revision.driver.clone(),
            executable: self.store.executable(&id, &revision.driver),
            capabilities: Capabilities::default(),
            timeout,
            verify_mount: true,
            runner: self.runner.clone(),
            observer: None,
        };
        let caller = Caller {
            driver,
            lock: self.volumes.layout().call_lock(&format!("init {id}")),
            redactor: Default::default(),
        };
        preflight::probe(&caller, &revision.executable.0, &revision.requires).await
    }
}
