//! Downloads a revision into the store, and probes and tests it there, where the kubelet cannot see it.

use std::{path::PathBuf, sync::Arc, time::Duration};

use flexor_api::{
    Capabilities, DriverName, KubeletPlugin, Origin, Problem, Revision, revision_object_name,
};
use k8s_openapi::api::apps::v1::ControllerRevision;
use kube::Api;
use tokio::task::block_in_place;

use super::{
    context::{Context, VolumeTest},
    desired::RunSpec,
    root::{self, RootError},
};
use crate::{
    cluster::{ApiError, call},
    drivers::fetch::{self, FetchError, Registry, RegistryAuth, Retry, Web},
    host::{HostError, content::Content},
    protocol::{
        driver::Settings,
        open,
        probe::{self, ProbeError},
    },
    state::volume::Pinned,
};

/// How much of the executable the probe inspects: enough for a whole script, or for the headers of
/// a binary.
const INSPECTED_BYTES: u64 = 1 << 20;

pub struct Failure {
    pub problem: Problem,
    /// The retry schedule, for a failure that a quick retry would not fix.
    pub retry: Option<Retry>,
    /// The controller has to run a pod of the revision's root image on this node.
    pub needs_root_pod: bool,
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self {
            problem,
            retry: None,
            needs_root_pod: false,
        }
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
    #[error(transparent)]
    Root(#[from] RootError),
    #[error("the revision's files were removed while it was being installed")]
    Removed,
}

pub async fn stage(
    cx: Arc<Context>,
    driver: DriverName,
    spec: RunSpec,
    is_proven: bool,
) -> Result<Capabilities, Failure> {
    let capabilities = store_and_probe(&cx, driver.clone(), &spec).await?;
    if let Some(volume) = spec.test_volume.filter(|_| !is_proven) {
        let pinned = Pinned {
            revision: spec.revision,
            capabilities,
            timeout_seconds: spec.policy.rules.timeout_seconds,
            verify_mount: spec.policy.rules.verify_mount,
            heal: None,
        };
        let namespace = cx.namespace.clone();
        cx.tester
            .test(VolumeTest {
                driver,
                pinned,
                volume,
                namespace,
            })
            .await?;
    }
    Ok(capabilities)
}

async fn store_and_probe(
    cx: &Context,
    driver: DriverName,
    spec: &RunSpec,
) -> Result<Capabilities, Failure> {
    let (resource, id, timeout) = (&spec.resource, &spec.revision, spec.timeout);
    let staged = async {
        let revision = match cx.store.load(id) {
            Some(stored) => stored,
            None => download(cx, resource, id).await?,
        };
        block_in_place(|| {
            cx.store
                .ensure(&revision, &cx.plugin_folder.executable(&driver))
        })?;
        for (name, origin) in revision.parts() {
            if block_in_place(|| cx.store.content(&revision, name)).is_none() {
                let content = fetch(cx, origin, &driver).await?;
                block_in_place(|| cx.store.put_fetched(id, &driver, name, &content))?;
            }
        }
        cx.store.gather_written(&driver)?;
        for siblings in [
            cx.store.written_by(&driver),
            cx.plugin_folder.folder(&driver),
        ] {
            cx.store.link_siblings(id, &driver, &siblings)?;
        }
        if let Some(root) = &revision.root {
            root::ensure(cx, id, root).await?;
        }
        probe(cx, &revision, timeout).await
    };
    staged.await.map_err(|error: StageError| {
        let reason = match &error {
            StageError::Unreadable { .. } | StageError::Altered(_) => "RevisionUnreadable",
            StageError::NotInstalled(_) => "NotInstalled",
            StageError::Fetch(error) => error.reason(),
            StageError::Host(_) | StageError::Removed => "InstallFailed",
            StageError::Root(error) => error.reason(),
            StageError::Probe(error) => error.reason(),
        };
        let (retry, needs_root_pod) = match &error {
            StageError::Fetch(error) => (error.retry(), false),
            StageError::Root(error) => (error.retry(), error.needs_pod()),
            _ => (None, false),
        };
        Failure {
            problem: Problem::new(reason, error),
            retry,
            needs_root_pod,
        }
    })
}

async fn download(cx: &Context, resource: &str, id: &str) -> Result<Revision, StageError> {
    let name = revision_object_name(resource, id);
    let api = Api::<ControllerRevision>::namespaced(cx.client.clone(), &cx.namespace);
    let object = call(api.get(&name))
        .await
        .map_err(|cause| StageError::Unreadable {
            name: name.clone(),
            cause,
        })?;
    let revision = object
        .data
        .and_then(|data| serde_json::from_value::<Revision>(data.0).ok());
    revision
        .filter(|revision| revision.id() == id)
        .ok_or(StageError::Altered(name))
}

async fn fetch(cx: &Context, origin: &Origin, driver: &DriverName) -> Result<Content, StageError> {
    let (environment, scratch) = (cx.runner.environment(), &cx.store.0);
    Ok(
        match (origin, block_in_place(|| cx.store.fetched_before(origin))) {
            (Origin::Inline(_) | Origin::Preinstalled {}, _) => {
                return Err(StageError::NotInstalled(
                    cx.plugin_folder.executable(driver),
                ));
            }
            (_, Some(content)) => content,
            (Origin::Http(sources), None) => Content::Bytes(
                fetch::over_http(&Web::new(environment, None)?, sources, scratch).await?,
            ),
            (Origin::Image(source), None) => {
                let login = RegistryAuth::read(&cx.client, &cx.namespace, source).await?;
                Content::Bytes(
                    Registry::new(source, login, environment)?
                        .file(&source.path, scratch)
                        .await?,
                )
            }
        },
    )
}

async fn probe(
    cx: &Context,
    revision: &Revision,
    timeout: Duration,
) -> Result<Capabilities, StageError> {
    let id = revision.id();
    let program = (cx
        .store
        .program(&id, &revision.driver, &cx.runner, &cx.layout))
    .ok_or(StageError::Removed)?;
    let start = || {
        cx.store
            .content(revision, revision.driver.file())?
            .start(INSPECTED_BYTES)
            .ok()
    };
    let content = block_in_place(start).unwrap_or_default();
    let lock = cx.layout.call_lock(&format!("init {id}"));
    let (name, node) = (revision.driver.clone(), &cx.node_settings.name);
    let driver = open(Settings::new(
        name, program, &cx.layout, node, timeout, lock,
    ));
    let reply = probe::probe(&*driver, &content, &revision.requires).await?;
    // This check also applies to `Supervised`, because `deletionPolicy: Retain` replaces the shim
    // with the driver itself.
    if reply.has_null_capabilities
        && revision.kubelet_plugin != KubeletPlugin::None
        && !revision.needs_flexor()
    {
        return Err(ProbeError::NullCapabilities.into());
    }
    Ok(reply.capabilities)
}
