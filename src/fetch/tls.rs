//! Which certificates a download trusts: the host's authorities, and those of a `caBundle`.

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
    // The controller's image has no files but the binary.
    if roots.is_empty() {
        roots.add_parsable_certificates(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned());
    }
    let blocks = ca_bundle.and_then(|bundle| pem::parse_many(bundle).ok()).unwrap_or_default();
    let bundle: Vec<CertificateDer> = blocks.into_iter().map(|block| block.into_contents().into()).collect();
    if ca_bundle.is_some() && roots.add_parsable_certificates(bundle.clone()).0 == 0 {
        return Err(FetchError::Invalid("caBundle holds no certificate: write it as PEM".to_owned()));
    }
    let usual = WebPkiServerVerifier::builder(Arc::new(roots))
        .build()
        .map_err(|error| FetchError::Invalid(format!("cannot set up TLS: {error}")))?;
    let verifier = Arc::new(Verifier { usual, bundle });
    Ok(ClientConfig::builder().dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
}

/// Also accepts a server whose own certificate is in the bundle, as Go and OpenSSL do. `openssl req -x509` marks
/// such a certificate as an authority's, and the usual verifier does not let an authority be a server.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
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
        match self.usual.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // The dates are checked before either of these errors can arise.
            Err(Error::InvalidCertificate(CertificateError::Other(_) | CertificateError::UnknownIssuer))
                if self.bundle.contains(certificate) =>
            {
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
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::{process::Command, time::Duration};

    use super::*;

    fn self_signed() -> CertificateDer<'static> {
        let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -keyout /dev/null \
                         -subj /CN=registry -addext subjectAltName=DNS:registry.example -outform DER";
        Command::new("openssl").args(arguments.split_whitespace()).output().unwrap().stdout.into()
    }

    #[test]
    #[allow(deprecated, reason = "as in `config`")]
    fn a_self_signed_certificate_passes_only_as_itself_for_its_name_and_its_time() {
        let (own, other, mut roots) = (self_signed(), self_signed(), RootCertStore::empty());
        roots.add(own.clone()).unwrap();
        let usual = WebPkiServerVerifier::builder(Arc::new(roots)).build().unwrap();
        let verifier = Verifier { usual, bundle: vec![own.clone()] };
        let passes = |certificate, name: &'static str, days: u64| {
            let now =
                UnixTime::since_unix_epoch(Duration::from_secs(UnixTime::now().as_secs() + days * 86_400));
            verifier.verify_server_cert(certificate, &[], &name.try_into().unwrap(), &[], now).is_ok()
        };
        assert!(passes(&own, "registry.example", 0));
        assert!(!passes(&own, "other.example", 0) && !passes(&own, "registry.example", 2));
        assert!(!passes(&other, "registry.example", 0));
    }
}
