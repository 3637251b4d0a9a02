//! TLS settings that trust one tenant's CAs and no others.

use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// Enough for every public CA. The settings are kept for as long as the server is called.
const MAX_BUNDLE_KIB: usize = 256;

pub(super) fn only(authorities: &[u8]) -> Result<ClientConfig, String> {
    if authorities.len() > MAX_BUNDLE_KIB << 10 {
        return Err(format!(
            "its caBundle, or the ca.crt of its certificateSecret, is larger than the limit of {MAX_BUNDLE_KIB} KiB: \
             keep only the CA of its server"
        ));
    }
    let bundle: Vec<CertificateDer<'static>> =
        CertificateDer::pem_slice_iter(authorities).flatten().collect();
    let (provider, mut roots) = (stallage_serving::crypto_provider(), RootCertStore::empty());
    roots.add_parsable_certificates(bundle.iter().cloned());
    let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
    let chains = chains.map_err(
        |_| "its caBundle, or the ca.crt of its certificateSecret, holds no certificate in PEM format",
    )?;
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?;
    Ok(config
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Bundle { bundle, chains }))
        .with_no_client_auth())
}

fn verify_dates(certificate: &CertificateDer<'_>, time: UnixTime) -> Result<(), CertificateError> {
    let (_, parsed) =
        x509_parser::parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;
    let [not_before, not_after] = [parsed.validity().not_before, parsed.validity().not_after].map(|date| {
        UnixTime::since_unix_epoch(Duration::from_secs(date.timestamp().try_into().unwrap_or(0)))
    });
    if time < not_before {
        Err(CertificateError::NotValidYetContext { time, not_before })
    } else if time > not_after {
        Err(CertificateError::ExpiredContext { time, not_after })
    } else {
        Ok(())
    }
}

/// Like kube-apiserver, and unlike webpki, this takes a self-signed CA as the server's own certificate. That is
/// what `openssl req -x509` makes.
#[derive(Debug)]
struct Bundle {
    bundle: Vec<CertificateDer<'static>>,
    chains: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for Bundle {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.bundle.contains(leaf) {
            verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
            return Ok(verify_dates(leaf, now).map(|()| ServerCertVerified::assertion())?);
        }
        self.chains.verify_server_cert(leaf, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
