//! Gets a revision's root. The agent asks for a pod of the image in its report, the controller creates
//! that pod, the container runtime pulls the image, and the agent copies the container's files.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use flexor_api::{PULLING_ROOT, Root, root_pod_name};
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::Api;
use tokio::task::block_in_place;

use super::context::Context;
use crate::{
    cluster::{ApiError, call},
    drivers::{
        fetch::Retry,
        roots::{Image, Roots},
    },
    host::{
        During, HostError,
        container::{
            self,
            root_copy::{COPY_ROOT, CopyError},
        },
        content::Content,
        exec::supervisor::{End, Request},
        files,
        process::{self, own_binary},
    },
};

const COPY_TIMEOUT: Duration = Duration::from_secs(1800);

#[derive(Debug, thiserror::Error)]
pub enum RootError {
    #[error("waiting for the controller to create the pod {0}, which pulls the root image")]
    NoPod(String),
    #[error("waiting for the pod {0} to pull the root image and start")]
    Starting(String),
    #[error(
        "the root image {0} cannot be pulled: correct root.image or root.pullSecret. The kubelet says: {1}"
    )]
    Pull(String, String),
    #[error(
        "the root image {0} has no variant for this node's architecture, {node}: add one, or narrow nodeSelector by \
         kubernetes.io/arch",
        node = crate::host::architecture()
    )]
    Architecture(String),
    #[error("the pod {0}, which pulls the root image, does not run: {1}")]
    Pod(String, String),
    #[error("cannot read the pod {0}, which pulls the root image: {1}")]
    Unreadable(String, ApiError),
    #[error("{0}")]
    TooLarge(String),
    #[error("cannot unpack the root image: {0}")]
    Copy(String),
    #[error(transparent)]
    Host(#[from] HostError),
}

impl RootError {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NoPod(_) | Self::Starting(_) => PULLING_ROOT,
            Self::Pull(..) => "RootPullFailed",
            Self::Architecture(_) => "WrongArchitecture",
            Self::Pod(..) | Self::Unreadable(..) => "RootPodFailed",
            Self::TooLarge(_) => "SourceTooLarge",
            Self::Copy(_) | Self::Host(_) => "InstallFailed",
        }
    }

    pub fn retry(&self) -> Option<Retry> {
        match self {
            Self::NoPod(_) | Self::Starting(_) | Self::Pull(..) => Some(Retry::Soon),
            Self::TooLarge(_) => Some(Retry::After(Duration::from_secs(3600))),
            _ => None,
        }
    }

    /// Whether the pod should exist until the next try. The kubelet goes on pulling meanwhile.
    pub fn needs_pod(&self) -> bool {
        !matches!(self, Self::TooLarge(_))
    }
}

/// The folder that the pod mounts. It has the program that the pod runs, since the image may have none.
pub fn pod_folder(cx: &Context, revision: &str) -> PathBuf {
    cx.store.0.join(revision).join(".pod")
}

pub async fn ensure(cx: &Context, revision: &str, root: &Root) -> Result<(), RootError> {
    let (roots, folder) = (Roots(&cx.layout), pod_folder(cx, revision));
    if roots.image_of(revision).is_none() {
        let program = folder.join("flexor");
        if !program.exists() {
            let own = Content::File(own_binary().into());
            block_in_place(|| files::replace_from(&program, own.open()?, 0o755))?;
        }
        let (pid, digest) = running_container(cx, revision, root).await?;
        let image = Image {
            digest,
            environment: image_environment(&process::read(pid, "environ")),
        };
        if image.environment.is_empty() {
            return Err(RootError::Copy(CopyError::PodEnded.to_string()));
        }
        block_in_place(|| roots.link(revision, &image))?;
        copy(cx, pid, &image.digest).await?;
    }
    Ok(files::remove_tree(&folder)?)
}

/// Returns the process of the pod's container, and the digest of its image.
async fn running_container(
    cx: &Context,
    revision: &str,
    root: &Root,
) -> Result<(i32, String), RootError> {
    let name = root_pod_name(revision, &cx.node_settings.name);
    let pod = match call(Api::<Pod>::namespaced(cx.reader.clone(), &cx.namespace).get(&name)).await
    {
        Ok(pod) if pod.metadata.deletion_timestamp.is_none() => pod,
        // A node may not ask for a pod that does not exist yet.
        Err(error) if !matches!(error.code(), Some(403 | 404)) => {
            return Err(RootError::Unreadable(name, error));
        }
        _ => return Err(RootError::NoPod(name)),
    };
    let (id, digest) = container_of(pod.status.unwrap_or_default(), &name, root)?;
    let uid = pod.metadata.uid.unwrap_or_default();
    let main = block_in_place(|| container::main_process(&uid, &id))
        .during("find the process of", &name)?;
    Ok((main.ok_or(RootError::Starting(name))?.process.pid, digest))
}

/// Returns the ID of the container and the digest of its image, or why it does not run.
fn container_of(status: PodStatus, pod: &str, root: &Root) -> Result<(String, String), RootError> {
    let container = status
        .container_statuses
        .into_iter()
        .flatten()
        .next()
        .unwrap_or_default();
    let state = container.state.unwrap_or_default();
    let after =
        |text: &str, separator| text.rsplit(separator).next().unwrap_or_default().to_owned();
    if let (Some(_), Some(id), false) = (
        state.running,
        container.container_id,
        container.image_id.is_empty(),
    ) {
        return Ok((after(&id, "://"), after(&container.image_id, "@")));
    }
    let (reason, message) = match (state.waiting, state.terminated) {
        (Some(waiting), _) => (waiting.reason, waiting.message),
        (_, Some(ended)) => (ended.reason, ended.message),
        _ => (None, None),
    };
    // A pod that the kubelet has rejected or evicted has its cause at the top.
    let (reason, message) = (
        status.reason.or(reason),
        status.message.or(message).unwrap_or_default(),
    );
    let (pod, image) = (pod.to_owned(), root.image.clone());
    Err(match reason.as_deref() {
        None | Some("ContainerCreating" | "PodInitializing") => RootError::Starting(pod),
        _ if ["no match for platform", "no image found in"]
            .iter()
            .any(|text| message.contains(text)) =>
        {
            RootError::Architecture(image)
        }
        Some(reason) if reason.contains("Image") || reason == "RegistryUnavailable" => {
            // The kubelet alternates between the error and the same with this start, and each change
            // would be a write to the FlexNode.
            let cause = message
                .split_once("ErrImagePull: ")
                .map_or(&*message, |(_, cause)| cause);
            RootError::Pull(image, cause.to_owned())
        }
        Some(reason) => RootError::Pod(pod, format!("{reason} {message}")),
    })
}

/// Returns a container's environment without what Kubernetes has added to the image's.
fn image_environment(environ: &str) -> BTreeMap<String, String> {
    let is_added = |name: &str| {
        name == "HOSTNAME"
            || ["KUBERNETES_PORT", "KUBERNETES_SERVICE_"]
                .iter()
                .any(|start| name.starts_with(start))
    };
    (environ
        .split('\0')
        .filter_map(|entry| entry.split_once('=')))
    .filter(|(name, _)| !is_added(name))
    .map(|(name, value)| (name.to_owned(), value.to_owned()))
    .collect()
}

async fn copy(cx: &Context, pid: i32, digest: &str) -> Result<(), RootError> {
    let destination = Roots(&cx.layout).files_of(digest);
    let request = Request {
        program: own_binary().into(),
        arguments: vec![
            COPY_ROOT.to_owned(),
            pid.to_string(),
            destination.display().to_string(),
        ],
        timeout: COPY_TIMEOUT,
        lock: Some((cx.layout.call_lock(digest), COPY_ROOT.to_owned())),
        ..Request::default()
    };
    let outcome = cx.runner.run(request).await;
    let message = outcome.stderr.trim().to_owned();
    match outcome.end {
        End::Exited(0) => Ok(()),
        End::Exited(code) if code == i32::from(CopyError::TOO_LARGE_EXIT_CODE) => {
            Err(RootError::TooLarge(message))
        }
        End::Exited(_) => Err(RootError::Copy(message)),
        end => Err(RootError::Copy(format!("the copy ended with {end:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn outcome(state: Value, image_id: &str) -> Result<(String, String), RootError> {
        let container =
            json!({"state": state, "imageID": image_id, "containerID": "containerd://c1"});
        let status = serde_json::from_value(json!({"containerStatuses": [container]})).unwrap();
        container_of(
            status,
            "pod",
            &Root {
                image: "tools:1".into(),
                pull_secret: None,
            },
        )
    }

    #[test]
    fn a_pods_status_gives_the_digest_or_names_the_cause() {
        for id in ["sha256:ab", "registry.example/tools@sha256:ab"] {
            assert_eq!(
                outcome(json!({"running": {}}), id).unwrap(),
                ("c1".into(), "sha256:ab".into())
            );
        }
        let waiting = |reason, message| {
            outcome(
                json!({"waiting": {"reason": reason, "message": message}}),
                "",
            )
            .unwrap_err()
        };
        assert_eq!(waiting("ContainerCreating", "").reason(), PULLING_ROOT);
        assert_eq!(
            waiting("CreateContainerError", "no room").reason(),
            "RootPodFailed"
        );
        assert_eq!(
            waiting("ErrImagePull", "no match for platform in manifest").reason(),
            "WrongArchitecture"
        );
        assert_eq!(
            waiting("ErrImagePull", "not found").to_string(),
            waiting(
                "ImagePullBackOff",
                "Back-off pulling image \"tools:1\": ErrImagePull: not found"
            )
            .to_string()
        );
    }
}
