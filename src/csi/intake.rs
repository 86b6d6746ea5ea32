//! Accepting connections and reading requests a few at a time. A request carries a volume's Secret, and the kubelet sends those of all of a
//! pod's volumes at once. What has not been read yet stays in the kubelet.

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

/// What a client may send before the request is read.
pub const WINDOW: u32 = 16 << 10;
/// The API server's limit for an object, with room for a Secret beside the pod's attributes.
const LARGEST_REQUEST: usize = 4 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection that lasts longer than this has a request that was let in, and other limits count those.
const NEW_FOR: Duration = Duration::from_millis(250);

static LARGE_READS: Semaphore = Semaphore::const_new(2);
static NEW_CONNECTIONS: Semaphore = Semaphore::const_new(32);

/// The kubelet connects once for each call. Connections that are not accepted yet cost the agent nothing.
pub async fn accept_in_turn(socket: UnixStream) -> io::Result<DuplexStream> {
    let turn = NEW_CONNECTIONS.acquire().await;
    let (server, relay) = authority::corrected(socket);
    tokio::spawn(async move {
        let mut relay = pin!(relay);
        if tokio::time::timeout(NEW_FOR, &mut relay).await.is_err() {
            drop(turn);
            relay.await;
        }
    });
    Ok(server)
}

pub async fn read_in_turn(request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    match read(body).await {
        Ok(bytes) => next.run(Request::from_parts(head, Body::from(bytes))).await,
        Err(status) => status.into_http::<Body>().into_response(),
    }
}

async fn read(body: Body) -> Result<Vec<u8>, Status> {
    let (mut chunks, mut bytes, mut turn) = (body.into_data_stream(), vec![], None);
    let too_slow = |_| Status::deadline_exceeded("the request did not arrive in time");
    while let Some(chunk) = tokio::time::timeout(READ_TIMEOUT, chunks.next()).await.map_err(too_slow)? {
        bytes.extend(chunk.map_err(|error| Status::cancelled(error.to_string()))?);
        if bytes.len() > LARGEST_REQUEST {
            return Err(Status::resource_exhausted("the request is larger than 4 MiB"));
        }
        // The usual request is far smaller, and never waits.
        if bytes.len() >= WINDOW as usize && turn.is_none() {
            turn = LARGE_READS.acquire().await.ok();
        }
    }
    Ok(bytes)
}
