//! Serves the CSI gRPC API, and converts its messages to and from Flexor's own types. No code
//! outside this folder uses protobuf.

mod authority;
mod identity;
mod intake;
mod node;
mod observe;
mod pending;
mod registration;
mod sockets;
mod status;

pub use self::sockets::{Registered, deregister, serve};
#[cfg(all(test, feature = "privileged-tests"))]
pub use self::{
    identity::Identity,
    node::Node,
    proto::{csi as messages, registration as registration_messages},
};

#[allow(clippy::all, dead_code, reason = "generated")]
mod proto {
    pub mod csi {
        tonic::include_proto!("csi.v1");

        /// `Debug` is not derived, because the request contains secrets.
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

type RpcResult<T> = Result<tonic::Response<T>, tonic::Status>;
