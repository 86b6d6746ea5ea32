//! The kubelet's plugin registration, which other drivers leave to a sidecar.

use std::path::PathBuf;

use tokio::sync::mpsc;
use tonic::Request;

use super::{Answer, proto::registration::*};
use crate::volume::request::Plugin;

pub struct Registration {
    pub plugin: Plugin,
    pub endpoint: PathBuf,
    /// Each verdict of the kubelet's.
    pub verdicts: mpsc::UnboundedSender<Result<(), String>>,
}

#[tonic::async_trait]
impl registration_server::Registration for Registration {
    async fn get_info(&self, _: Request<InfoRequest>) -> Answer<PluginInfo> {
        Ok(PluginInfo {
            r#type: "CSIPlugin".to_owned(),
            name: self.plugin.name().to_owned(),
            endpoint: self.endpoint.to_string_lossy().into_owned(),
            supported_versions: vec!["1.0.0".to_owned()],
        }
        .into())
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Answer<RegistrationStatusResponse> {
        let status = request.into_inner();
        // Nobody listens once this socket is being replaced.
        let _ = self.verdicts.send(if status.plugin_registered { Ok(()) } else { Err(status.error) });
        Ok(RegistrationStatusResponse {}.into())
    }
}
