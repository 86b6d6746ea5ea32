//! Reads the kubelet's own record of a CSI volume, which helps when Flexor's record is lost.

use serde::Deserialize;

use crate::{
    state::layout::Target,
    volumes::{context::Context, request::Plugin},
};

/// The kubelet's `vol_data.json`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KubeletVolumeData {
    pub driver_name: String,
    pub volume_handle: String,
    #[serde(default)]
    pub volume_lifecycle_mode: String,
}

pub fn kubelet_volume_data(cx: &Context, target: &Target) -> Option<KubeletVolumeData> {
    serde_json::from_slice(&std::fs::read(cx.layout.kubelet_volume_data(target)).ok()?).ok()
}

pub fn belongs_to_another_driver(cx: &Context, target: &Target, plugin: Plugin) -> bool {
    kubelet_volume_data(cx, target).is_some_and(|note| note.driver_name != plugin.name())
}
