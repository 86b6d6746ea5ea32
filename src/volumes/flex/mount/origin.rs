//! Reads again, as the node, what the kubelet put into a volume's publish request. The request does not name the
//! Secret, and no record holds its values.

use flexor_api::SecretName;
use k8s_openapi::api::core::v1::{
    PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec, Secret,
};
use kube::Api;
use tokio::sync::Semaphore;

use crate::{
    cluster::{ApiError, call, pod::Pod},
    protocol::options::{MountContext, Secrets},
    state::volume::{FlexVolume, Publication},
    volumes::context::Context,
};

/// A pod or a Secret may take more than a MiB, and all volumes ask at once when the agent starts.
static READS: Semaphore = Semaphore::const_new(8);

#[derive(Debug, thiserror::Error)]
pub enum OriginError {
    #[error("cannot read the volume's {0}: {1}")]
    Unreadable(&'static str, ApiError),
    #[error("the pod has been deleted")]
    PodGone,
    #[error("its PersistentVolume has been replaced by another of the same name: delete the pod")]
    VolumeReplaced,
    #[error("the volume's claim has been deleted: delete the pod")]
    Released,
}

async fn read<T>(
    what: &'static str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, OriginError> {
    let _permit = READS.acquire().await;
    call(request)
        .await
        .map_err(|error| OriginError::Unreadable(what, error))
}

async fn pod_of(cx: &Context, publication: &Publication) -> Result<Pod, OriginError> {
    let id = &publication.pod;
    let pod = read(
        "pod",
        Api::<Pod>::namespaced(cx.reader.clone(), &id.namespace).get(&id.name),
    )
    .await?;
    (pod.id() == *id).then_some(pod).ok_or(OriginError::PodGone)
}

/// Returns what the first `mount` was told of the pod. It has no secrets.
pub async fn mount_context(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
) -> Result<MountContext, OriginError> {
    let (service_account, fs_group) = match &volume.details {
        Some(details) => (details.service_account.clone(), details.fs_group),
        None => {
            let spec = pod_of(cx, publication).await?.spec;
            (spec.service_account_name, spec.security_context.fs_group)
        }
    };
    Ok(MountContext {
        pod: publication.pod.clone(),
        service_account,
        fs_group,
        secrets: Secrets::default(),
    })
}

/// Returns the name of the volume's Secret, which can never change.
pub async fn secret_name(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
) -> Result<Option<SecretName>, OriginError> {
    if volume.is_inline {
        let mut volumes = pod_of(cx, publication).await?.spec.volumes.into_iter();
        let own = volumes.find(|own| own.name == publication.name);
        return Ok(own
            .and_then(|own| own.csi?.node_publish_secret_ref)
            .map(|secret| SecretName {
                namespace: publication.pod.namespace.clone(),
                name: secret.name,
            }));
    }
    persistent_secret_name(cx, &publication.name, &publication.volume_id).await
}

pub async fn persistent_secret_name(
    cx: &Context,
    name: &str,
    volume_id: &str,
) -> Result<Option<SecretName>, OriginError> {
    let spec = persistent_volume(cx, name, volume_id).await?.spec;
    Ok(spec.and_then(|spec| SecretName::of_mount(&spec.csi?)))
}

pub async fn persistent_volume(
    cx: &Context,
    name: &str,
    volume_id: &str,
) -> Result<PersistentVolume, OriginError> {
    let api = Api::<PersistentVolume>::all(cx.reader.clone());
    let volume = read("PersistentVolume", api.get(name)).await?;
    let csi = volume.spec.as_ref().and_then(|spec| spec.csi.as_ref());
    match csi.is_some_and(|csi| csi.volume_handle == volume_id) {
        true => Ok(volume),
        false => Err(OriginError::VolumeReplaced),
    }
}

pub async fn claim_of(
    cx: &Context,
    volume: &PersistentVolumeSpec,
) -> Result<PersistentVolumeClaim, OriginError> {
    let claim = volume.claim_ref.clone().unwrap_or_default();
    let (namespace, name) = (claim.namespace.zip(claim.name)).ok_or(OriginError::Released)?;
    read(
        "claim",
        Api::namespaced(cx.reader.clone(), &namespace).get(&name),
    )
    .await
}

pub async fn secrets(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
) -> Result<Secrets, OriginError> {
    read_secret(cx, secret_name(cx, publication, volume).await?).await
}

pub async fn read_secret(cx: &Context, name: Option<SecretName>) -> Result<Secrets, OriginError> {
    let Some(SecretName { namespace, name }) = name else {
        return Ok(Secrets::default());
    };
    let secret = read(
        "Secret",
        Api::<Secret>::namespaced(cx.reader.clone(), &namespace).get(&name),
    )
    .await?;
    Ok(Secrets::from(secret))
}
