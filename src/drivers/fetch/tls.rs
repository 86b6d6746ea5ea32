//! Configures TLS for downloads, which trust the host's certificate authorities and those in a
//! `caBundle`.

use std::sync::Arc;

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::FetchError;

#[allow(deprecated, reason = "it takes the provider that kube uses too, ring")]
pub fn config(ca_bundle: Option<&str>) -> Result<ClientConfig, FetchError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    // Fall back to the built-in roots, because the controller's image contains only the binary.
    if roots.is_empty() {
        roots.add_parsable_certificates(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned());
    }
    let blocks = ca_bundle
        .and_then(|bundle| pem::parse_many(bundle).ok())
        .unwrap_or_default();
    let bundle: Vec<CertificateDer> = blocks
        .into_iter()
        .map(|block| block.into_contents().into())
        .collect();
    if ca_bundle.is_some() && roots.add_parsable_certificates(bundle.clone()).0 == 0 {
        return Err(FetchError::Invalid(
            "caBundle holds no certificate: write it as PEM".to_owned(),
        ));
    }
    let standard = WebPkiServerVerifier::builder(Arc::new(roots))
        .build()
        .map_err(|error| FetchError::Invalid(format!("cannot set up TLS: {error}")))?;
    let verifier = Arc::new(Verifier { standard, bundle });
    Ok(ClientConfig::builder()
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth())
}

/// A verifier that also accepts a server whose own certificate is in the bundle, as Go and OpenSSL
/// do. `openssl req -x509` marks such a certificate as a CA, and the standard verifier does not
/// accept a CA certificate from a server.
#[derive(Debug)]
struct Verifier {
    standard: Arc<WebPkiServerVerifier>,
    bundle: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self
            .standard
            .verify_server_cert(certificate, intermediates, name, ocsp, now)
        {
            // The standard verifier checks the validity dates before it can return either of these
            // errors.
            Err(Error::InvalidCertificate(
                CertificateError::Other(_) | CertificateError::UnknownIssuer,
            )) if self.bundle.contains(certificate) => {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)
                    .map(|()| ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::{process::Command, time::Duration};

    use super::*;

    fn self_signed() -> CertificateDer<'static> {
        let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -keyout /dev/null \
                         -subj /CN=registry -addext subjectAltName=DNS:registry.example -outform DER";
        Command::new("openssl")
            .args(arguments.split_whitespace())
            .output()
            .unwrap()
            .stdout
            .into()
    }

    #[test]
    #[allow(deprecated, reason = "as in `config`")]
    fn a_self_signed_certificate_must_be_in_the_bundle_match_the_name_and_be_unexpired() {
        let (own, other, mut roots) = (self_signed(), self_signed(), RootCertStore::empty());
        roots.add(own.clone()).unwrap();
        let standard = WebPkiServerVerifier::builder(Arc::new(roots))
            .build()
            .unwrap();
        let verifier = Verifier {
            standard,
            bundle: vec![own.clone()],
        };
        let passes = |certificate, name: &'static str, days: u64| {
            let now = UnixTime::since_unix_epoch(Duration::from_secs(
                UnixTime::now().as_secs() + days * 86_400,
            ));
            verifier
                .verify_server_cert(certificate, &[], &name.try_into().unwrap(), &[], now)
                .is_ok()
        };
        assert!(passes(&own, "registry.example", 0));
        assert!(!passes(&own, "other.example", 0) && !passes(&own, "registry.example", 2));
        assert!(!passes(&other, "registry.example", 0));
    }
}
