//! Relays a connection to the gRPC server, and corrects its `:authority` header. The kubelet's
//! registration client puts the socket's path there, which is not a host name, so the `h2` crate
//! would reset the stream.

use std::io;

use loona_hpack::{Decoder, Encoder};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream},
    net::UnixStream,
};

const PREFACE_LENGTH: usize = 24;
/// HTTP/2's default maximum frame size, which the server does not raise.
const MAX_FRAME: usize = 16_384;
const HEADERS: u8 = 0x1;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
/// `:authority: localhost`, as Go's gRPC encodes it.
const LOCALHOST: &[u8] = b"\x41\x86\xa0\xe4\x1d\x13\x9d\x09";

/// Returns the server's end of the connection, and a future that relays data until the connection
/// ends.
pub fn with_corrected_authority(
    mut socket: UnixStream,
) -> (DuplexStream, impl Future<Output = ()>) {
    let (server, mut own) = tokio::io::duplex(MAX_FRAME);
    let relay = async move {
        let ((from_client, mut to_client), (mut from_server, to_server)) =
            (socket.split(), tokio::io::split(&mut own));
        // The connection ends as soon as either side ends, with or without an error.
        tokio::select! {
            _ = forward(BufReader::new(from_client), to_server) => {}
            _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
        }
    };
    (server, relay)
}

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let [high, middle, low, kind] = from.read_u32().await?.to_be_bytes();
        let (flags, stream) = (from.read_u8().await?, from.read_u32().await?);
        let mut payload =
            vec![0; within_limit(u32::from_be_bytes([0, high, middle, low]) as usize)?];
        from.read_exact(&mut payload).await?;
        Ok(Self {
            kind,
            flags,
            stream,
            payload,
        })
    }

    fn bytes(&self) -> Vec<u8> {
        let length = (self.payload.len() as u32).to_be_bytes();
        [
            &length[1..],
            &[self.kind, self.flags],
            &self.stream.to_be_bytes(),
            &self.payload,
        ]
        .concat()
    }

    /// The header block of a HEADERS frame, without padding and priority.
    fn fragment(&self) -> Option<&[u8]> {
        let (padding, rest) = if self.flags & PADDED == 0 {
            (&0, &self.payload[..])
        } else {
            self.payload.split_first()?
        };
        rest.get(
            if self.flags & PRIORITY == 0 { 0 } else { 5 }
                ..rest.len().checked_sub((*padding).into())?,
        )
    }
}

fn within_limit(length: usize) -> io::Result<usize> {
    if length <= MAX_FRAME {
        Ok(length)
    } else {
        Err(io::ErrorKind::InvalidData.into())
    }
}

async fn forward(
    mut client: impl AsyncRead + Unpin,
    mut server: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut preface = [0; PREFACE_LENGTH];
    client.read_exact(&mut preface).await?;
    server.write_all(&preface).await?;
    let (mut decoder, mut encoder) = (Decoder::new(), Encoder::new());
    let mut is_first = true;
    loop {
        let mut frame = Frame::read(&mut client).await?;
        if frame.kind == HEADERS {
            // This is the kubelet's CSI client, whose header needs no correction. It connects for
            // each volume every minute or two, and decoding would be most of the cost of that, so
            // the bytes are copied unchanged.
            if std::mem::take(&mut is_first)
                && frame
                    .payload
                    .windows(LOCALHOST.len())
                    .any(|part| part == LOCALHOST)
            {
                server.write_all(&frame.bytes()).await?;
                return tokio::io::copy(&mut client, &mut server).await.map(drop);
            }
            let (mut block, mut flags) = (
                frame.fragment().ok_or(io::ErrorKind::InvalidData)?.to_vec(),
                frame.flags,
            );
            while flags & END_HEADERS == 0 {
                let continuation = Frame::read(&mut client).await?;
                block.extend(continuation.payload);
                within_limit(block.len())?;
                flags = continuation.flags;
            }
            let headers = decoder
                .decode(&block)
                .map_err(|_| io::ErrorKind::InvalidData)?;
            let headers = headers.iter().map(|(name, value)| {
                (
                    &name[..],
                    if name == b":authority" {
                        b"localhost"
                    } else {
                        &value[..]
                    },
                )
            });
            (frame.payload, frame.flags) = (
                encoder.encode(headers),
                frame.flags & END_STREAM | END_HEADERS,
            );
        }
        server.write_all(&frame.bytes()).await?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_connection_that_needs_no_correction_passes_as_it_is() {
        assert_eq!(
            Decoder::new().decode(LOCALHOST).unwrap(),
            [(":authority".into(), "localhost".into())]
        );
        let headers = Frame {
            kind: HEADERS,
            flags: END_HEADERS,
            stream: 1,
            payload: [b"\x83", LOCALHOST].concat(),
        };
        let (input, mut output) = (
            [vec![0; PREFACE_LENGTH], headers.bytes(), b"the rest".into()].concat(),
            vec![],
        );
        forward(&input[..], &mut output).await.unwrap();
        assert_eq!(output, input);
    }

    #[tokio::test]
    async fn only_the_authority_changes_however_the_headers_are_framed() {
        let block = Encoder::new().encode([
            (&b":authority"[..], &b"/var/lib/kubelet/a.sock"[..]),
            (b":path", b"/GetInfo"),
        ]);
        let frames = [
            Frame {
                kind: HEADERS,
                flags: PADDED | PRIORITY,
                stream: 1,
                payload: [&[2, 0, 0, 0, 0, 9], &block[..7], &[0, 0]].concat(),
            },
            Frame {
                kind: 0x9,
                flags: END_HEADERS,
                stream: 1,
                payload: block[7..].to_vec(),
            },
            Frame {
                kind: 0x0,
                flags: END_STREAM,
                stream: 1,
                payload: b"body".to_vec(),
            },
        ];
        let (input, mut output) = (
            [
                vec![0; PREFACE_LENGTH],
                frames.iter().flat_map(Frame::bytes).collect(),
            ]
            .concat(),
            vec![],
        );
        assert_eq!(
            forward(&input[..], &mut output).await.unwrap_err().kind(),
            io::ErrorKind::UnexpectedEof
        );

        let mut rest = &output[PREFACE_LENGTH..];
        let headers = Frame::read(&mut rest).await.unwrap();
        let expected = [(":authority", "localhost"), (":path", "/GetInfo")]
            .map(|(name, value)| (name.into(), value.into()));
        assert_eq!(
            (
                Decoder::new().decode(&headers.payload).unwrap(),
                headers.flags
            ),
            (expected.to_vec(), END_HEADERS)
        );
        assert_eq!(rest, frames[2].bytes());
    }
}
