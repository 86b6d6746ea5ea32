//! Connects two nodes with TLS 1.3. Each side has a key that is made for one copy, and accepts only the other's.

#![allow(deprecated, reason = "it takes the provider that kube uses too, ring")]

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use ring::{rand::SystemRandom, signature::Ed25519KeyPair};
use rustix::net::sockopt;
use rustls::{
    ClientConfig, ClientConnection, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    ServerConnection, SignatureScheme, StreamOwned,
    client::{
        AlwaysResolvesClientRawPublicKeys,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{
        ring::{default_provider, sign::any_eddsa_type},
        verify_tls13_signature_with_raw_key,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};
use serde::{Deserialize, Serialize};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Anything on the network may connect, so each handshake has a thread, and none holds up the real one.
const MAX_HANDSHAKES: usize = 64;
const ACCEPT_PERIOD: Duration = Duration::from_millis(5);
/// A node that is lost is noticed after about a minute.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBES: u32 = 5;
/// A receiver that takes nothing for this long must not keep the reader's turn.
const WRITE_TIMEOUT: Duration = Duration::from_secs(300);

/// A private key. It never leaves its node.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key(Vec<u8>);

impl Key {
    pub fn generate() -> io::Result<Self> {
        let made = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new());
        Ok(Self(
            made.map_err(|_| io::Error::other("the kernel gave no random bytes"))?
                .as_ref()
                .to_vec(),
        ))
    }

    pub fn public(&self) -> io::Result<Vec<u8>> {
        Ok(self
            .certified()?
            .cert
            .iter()
            .flat_map(|own| own.to_vec())
            .collect())
    }

    fn certified(&self) -> io::Result<Arc<CertifiedKey>> {
        let key = any_eddsa_type(&self.0.as_slice().into()).map_err(io::Error::other)?;
        let public = key
            .public_key()
            .map(|own| CertificateDer::from(own.to_vec()));
        Ok(CertifiedKey::new(Vec::from_iter(public), key).into())
    }
}

/// The other node's public key.
#[derive(Debug)]
struct Peer(Vec<u8>);

impl Peer {
    fn check(&self, key: &CertificateDer) -> Result<(), Error> {
        (**key == *self.0)
            .then_some(())
            .ok_or(rustls::CertificateError::UnknownIssuer.into())
    }
}

/// Both of rustls's traits have these.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &default_provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &self.0.as_slice().into(),
                signature,
                algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Peer {
    fn verify_server_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for Peer {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}

fn with_handshake<T>(
    socket: &mut TcpStream,
    shake: impl FnOnce(&mut TcpStream) -> io::Result<T>,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    shake(socket)?;
    // The other side may read a whole volume before it answers.
    socket.set_read_timeout(None)?;
    socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
    sockopt::set_socket_keepalive(&*socket, true)?;
    sockopt::set_tcp_keepidle(&*socket, KEEPALIVE_PERIOD)?;
    sockopt::set_tcp_keepintvl(&*socket, KEEPALIVE_PERIOD)?;
    Ok(sockopt::set_tcp_keepcnt(&*socket, KEEPALIVE_PROBES)?)
}

pub fn connect(
    address: SocketAddr,
    key: &Key,
    peer: Vec<u8>,
) -> io::Result<impl Read + Write + Send + use<>> {
    let mut provider = default_provider();
    // AES-128 is the fastest of them.
    provider
        .cipher_suites
        .sort_by_key(|own| own.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    let config = (ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&TLS13]))
    .map_err(io::Error::other)?
    .dangerous()
    .with_custom_certificate_verifier(Arc::new(Peer(peer)))
    .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
        key.certified()?,
    )));
    let mut connection =
        ClientConnection::new(config.into(), address.ip().into()).map_err(io::Error::other)?;
    let mut socket = TcpStream::connect_timeout(&address, HANDSHAKE_TIMEOUT)?;
    with_handshake(&mut socket, |socket| connection.complete_io(socket))?;
    Ok(StreamOwned::new(connection, socket))
}

/// Waits for the one connection that proves to have the peer's key, and then closes the port.
pub fn accept(
    listener: TcpListener,
    key: &Key,
    peer: Vec<u8>,
    timeout: Duration,
) -> io::Result<impl Read + Write + Send + use<>> {
    let mut config = (ServerConfig::builder_with_provider(default_provider().into())
        .with_protocol_versions(&[&TLS13]))
    .map_err(io::Error::other)?
    .with_client_cert_verifier(Arc::new(Peer(peer)))
    .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(
        key.certified()?,
    )));
    config.send_tls13_tickets = 0;
    let (config, began, (sender, proven)) = (Arc::new(config), Instant::now(), mpsc::channel());
    let mut handshakes = Vec::<(TcpStream, std::thread::JoinHandle<io::Result<()>>)>::new();
    listener.set_nonblocking(true)?;
    while began.elapsed() < timeout {
        let mut wait = ACCEPT_PERIOD;
        if let Ok((mut socket, _)) = listener.accept() {
            handshakes.retain(|(_, thread)| !thread.is_finished());
            if handshakes.len() == MAX_HANDSHAKES {
                let _ = handshakes.remove(0).0.shutdown(std::net::Shutdown::Both);
            }
            let (config, sender, twin) = (config.clone(), sender.clone(), socket.try_clone()?);
            let shake = move || {
                let mut connection = ServerConnection::new(config).map_err(io::Error::other)?;
                let shaken = with_handshake(&mut socket, |socket| connection.complete_io(socket));
                shaken.inspect_err(|_| drop(socket.shutdown(std::net::Shutdown::Both)))?;
                sender
                    .send(StreamOwned::new(connection, socket))
                    .map_err(io::Error::other)
            };
            handshakes.push((twin, std::thread::Builder::new().spawn(shake)?));
            wait = Duration::ZERO;
        }
        if let Ok(stream) = proven.recv_timeout(wait) {
            return Ok(stream);
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}
