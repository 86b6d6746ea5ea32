//! gRPC to and from the project's own types. Nothing outside this folder sees protobuf.

mod authority;
mod identity;
mod intake;
mod node;
mod pending;
mod registration;
mod sockets;
mod status;

pub use sockets::{Registered, deregister, serve};

#[allow(clippy::all, dead_code, reason = "generated")]
mod proto {
    pub mod csi {
        tonic::include_proto!("csi.v1");

        /// By hand, since the request carries secrets.
        impl std::fmt::Debug for NodePublishVolumeRequest {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct("NodePublishVolumeRequest")
                    .field("volume_id", &self.volume_id)
                    .finish_non_exhaustive()
            }
        }
    }

    pub mod registration {
        tonic::include_proto!("pluginregistration");
    }
}

type Answer<T> = Result<tonic::Response<T>, tonic::Status>;
