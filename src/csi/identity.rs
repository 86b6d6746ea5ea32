//! Implements the CSI Identity service, which reports the name and version of the driver.

use tonic::Request;

use super::{RpcResult, proto::csi::*};
use crate::volumes::request::Plugin;

pub struct Identity(pub Plugin);

#[tonic::async_trait]
impl identity_server::Identity for Identity {
    async fn get_plugin_info(
        &self,
        _: Request<GetPluginInfoRequest>,
    ) -> RpcResult<GetPluginInfoResponse> {
        Ok(GetPluginInfoResponse {
            name: self.0.name().to_owned(),
            vendor_version: env!("CARGO_PKG_VERSION").to_owned(),
        }
        .into())
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> RpcResult<GetPluginCapabilitiesResponse> {
        Ok(GetPluginCapabilitiesResponse {}.into())
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> RpcResult<ProbeResponse> {
        Ok(ProbeResponse {}.into())
    }
}
