use tonic::Request;

use super::{Answer, proto::csi::*};
use crate::volume::request::Plugin;

pub struct Identity(pub Plugin);

#[tonic::async_trait]
impl identity_server::Identity for Identity {
    async fn get_plugin_info(&self, _: Request<GetPluginInfoRequest>) -> Answer<GetPluginInfoResponse> {
        Ok(GetPluginInfoResponse {
            name: self.0.name().to_owned(),
            vendor_version: env!("CARGO_PKG_VERSION").to_owned(),
        }
        .into())
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Answer<GetPluginCapabilitiesResponse> {
        Ok(GetPluginCapabilitiesResponse {}.into())
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Answer<ProbeResponse> {
        Ok(ProbeResponse {}.into())
    }
}
