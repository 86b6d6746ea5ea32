//! Implements the kubelet's plugin registration service. Other CSI drivers leave this to a sidecar.

use std::path::PathBuf;

use tokio::sync::mpsc;
use tonic::Request;

use super::{RpcResult, proto::registration::*};
use crate::volumes::request::Plugin;

pub struct Registration {
    pub plugin: Plugin,
    pub endpoint: PathBuf,
    /// The channel for each registration result that the kubelet reports.
    pub results: mpsc::UnboundedSender<Result<(), String>>,
}

#[tonic::async_trait]
impl registration_server::Registration for Registration {
    async fn get_info(&self, _: Request<InfoRequest>) -> RpcResult<PluginInfo> {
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
    ) -> RpcResult<RegistrationStatusResponse> {
        let status = request.into_inner();
        // Sending fails when this socket is being replaced, because the receiver is gone.
        let _ = self.results.send(if status.plugin_registered {
            Ok(())
        } else {
            Err(status.error)
        });
        Ok(RegistrationStatusResponse {}.into())
    }
}
