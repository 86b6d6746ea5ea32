//! Accepts connections and reads requests a few at a time, so that unread requests stay in the
//! kubelet. This matters because a request contains its volume's Secret, and the kubelet sends the
//! requests for all of a pod's volumes at once.

use std::{io, pin::pin, time::Duration};

use axum::{
    body::Body,
    extract::Request,
    middleware::Next,
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use tokio::{io::DuplexStream, net::UnixStream, sync::Semaphore};
use tonic::Status;

use super::authority;

/// The HTTP/2 stream window: how many bytes a client may send before the server reads the request.
pub const WINDOW: u32 = 16 << 10;
/// The API server's limit for an object, with room for a Secret beside the pod's attributes.
const MAX_REQUEST_SIZE: usize = 4 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a connection counts as new. An older connection has a request that was admitted, and
/// other limits count those requests.
const NEW_CONNECTION_PERIOD: Duration = Duration::from_millis(250);

static LARGE_READS: Semaphore = Semaphore::const_new(2);
static NEW_CONNECTIONS: Semaphore = Semaphore::const_new(32);

/// Waits for a permit, and then serves the connection. The kubelet connects once for each call, and
/// connections that are not accepted yet cost the agent nothing.
pub async fn accept_with_limit(socket: UnixStream) -> io::Result<DuplexStream> {
    let permit = NEW_CONNECTIONS.acquire().await;
    let (server, relay) = authority::with_corrected_authority(socket);
    tokio::spawn(async move {
        let mut relay = pin!(relay);
        if tokio::time::timeout(NEW_CONNECTION_PERIOD, &mut relay)
            .await
            .is_err()
        {
            drop(permit);
            relay.await;
        }
    });
    Ok(server)
}

pub async fn read_with_limit(request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    match read(body).await {
        Ok(bytes) => next.run(Request::from_parts(head, Body::from(bytes))).await,
        Err(status) => status.into_http::<Body>().into_response(),
    }
}

async fn read(body: Body) -> Result<Vec<u8>, Status> {
    let (mut chunks, mut bytes, mut permit) = (body.into_data_stream(), vec![], None);
    let too_slow = |_| Status::deadline_exceeded("the request did not arrive in time");
    while let Some(chunk) = tokio::time::timeout(READ_TIMEOUT, chunks.next())
        .await
        .map_err(too_slow)?
    {
        bytes.extend(chunk.map_err(|error| Status::cancelled(error.to_string()))?);
        if bytes.len() > MAX_REQUEST_SIZE {
            return Err(Status::resource_exhausted(
                "the request is larger than 4 MiB",
            ));
        }
        // Only large requests need a permit. A typical request is far smaller, and never waits.
        if bytes.len() >= WINDOW as usize && permit.is_none() {
            permit = LARGE_READS.acquire().await.ok();
        }
    }
    Ok(bytes)
}
