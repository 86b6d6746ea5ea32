//! Helps each kind of source to read its part of a pod's spec.

use serde::Deserialize;

use super::{error::PlanError, interface::Item};
use crate::{
    cluster::pod::{Container, Pod, UnknownField},
    volumes::live::path::{FilePath, InvalidPath},
};

const DEFAULT_MODE: i32 = 0o644;

/// The fields of a volume that apply to all of its sources.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Defaults {
    pub default_mode: Option<i32>,
    pub default_user: Option<u32>,
}

/// The context for parsing a source: its pod, and the volume's rules for the modes and owners of
/// files.
pub struct ParseContext<'a> {
    pub pod: &'a Pod,
    default_mode: i32,
    group: Option<u32>,
    /// The source volume's own `defaultUser`.
    volume_user: Option<u32>,
    /// The attribute `defaultUser`.
    attribute_user: Option<u32>,
    pod_user: Option<u32>,
}

impl<'a> ParseContext<'a> {
    /// `attribute_user` is the volume attribute `defaultUser`.
    pub fn new(pod: &'a Pod, defaults: Defaults, attribute_user: Option<u32>) -> Self {
        Self {
            pod,
            default_mode: defaults.default_mode.unwrap_or(DEFAULT_MODE),
            group: pod.spec.security_context.fs_group,
            volume_user: defaults.default_user,
            attribute_user,
            pod_user: common_user(pod),
        }
    }

    /// The mode and the owner of a file.
    pub fn mode_and_owner(&self, mode: Option<i32>, user: Option<u32>) -> (u32, u32) {
        let mode = mode.unwrap_or(self.default_mode).cast_unsigned() & 0o777;
        // Users set the attribute `defaultUser` so that a key can be private. Adding the group bits
        // for fsGroup would undo that.
        let group_bits = if self.group.is_some() && self.attribute_user.is_none() {
            0o440
        } else {
            0
        };
        (
            mode | group_bits,
            user.or(self.volume_user)
                .or(self.attribute_user)
                .unwrap_or(0),
        )
    }

    pub fn file_item(
        &self,
        path: &str,
        mode: Option<i32>,
        user: Option<u32>,
    ) -> Result<Item, InvalidPath> {
        let (mode, owner) = self.mode_and_owner(mode, user);
        Ok(Item {
            path: FilePath::new(path)?,
            mode,
            owner,
        })
    }

    /// Returns the item for a token or a trust bundle. The file gets mode 0600 if an owner or an
    /// fsGroup is known, since the pod can then still read it.
    pub fn credential_item(&self, path: &str, user: Option<u32>) -> Result<Item, InvalidPath> {
        let owner = user
            .or(self.volume_user)
            .or(self.attribute_user)
            .or(self.pod_user);
        self.file_item(path, owner.or(self.group).map(|_| 0o600), owner)
    }
}

/// Rejects an unknown field. Otherwise a field that Kubernetes has added would be silently ignored.
pub fn reject_unknown_fields(unknown: &UnknownField) -> Result<(), PlanError> {
    match &unknown.0 {
        Some(field) => Err(PlanError::UnknownField(field.clone())),
        None => Ok(()),
    }
}

/// The user that every container runs as, if there is one.
fn common_user(pod: &Pod) -> Option<u32> {
    let user = |container: &Container| {
        container
            .security_context
            .run_as_user
            .or(pod.spec.security_context.run_as_user)
    };
    let mut users = pod
        .spec
        .containers
        .iter()
        .chain(&pod.spec.init_containers)
        .map(user);
    users
        .next()?
        .filter(|first| users.all(|user| user == Some(*first)))
}
