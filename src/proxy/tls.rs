//! Verified TLS to the app.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme, crypto,
};

use super::sockets::{Forgiving, Secured};

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("--upstream-ca is given, but --upstream is not https. Write it as https://HOST:PORT")]
    NotHttps,
    #[error("cannot use {0:?}: {1}. Give --upstream-ca a file of PEM certificates")]
    BadFile(PathBuf, String),
    #[error("this system has no root certificates. Install ca-certificates, or give --upstream-ca")]
    NoRoots,
}

/// Why a handshake failed.
#[derive(Debug, thiserror::Error)]
#[error("{cause}. {remedy}")]
pub struct Refusal {
    pub cause: String,
    pub remedy: &'static str,
}

pub struct Tls {
    name: ServerName<'static>,
    http1: TlsConnector,
    http2: TlsConnector,
}

impl Tls {
    /// Trusts the certificates in `ca_file`, or else the system's.
    pub fn new(name: ServerName<'static>, ca_file: Option<&Path>) -> Result<Self, SetupError> {
        let unusable = |why: String| {
            ca_file.map_or(SetupError::NoRoots, |path| SetupError::BadFile(path.to_owned(), why))
        };
        let trusted = match ca_file {
            Some(path) => CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect)
                .map_err(|error| unusable(error.to_string()))?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let provider = Arc::new(crypto::aws_lc_rs::default_provider());
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone())
            .build()
            .map_err(|_| unusable("it holds no certificate".to_owned()))?;
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("the default provider has the default versions")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { chains, trusted }))
            .with_no_client_auth();
        let offering = |protocol: &[u8]| {
            let mut config = config.clone();
            config.alpn_protocols = vec![protocol.to_vec()];
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self { name, http1: offering(b"http/1.1"), http2: offering(b"h2") })
    }

    pub async fn secure(&self, stream: Forgiving, is_http2: bool) -> Result<Secured, Refusal> {
        let connector = if is_http2 { &self.http2 } else { &self.http1 };
        let secured = connector.connect(self.name.clone(), stream).await.map_err(|error| explain(&error))?;
        Ok(Secured(Box::new(secured)))
    }
}

fn explain(error: &io::Error) -> Refusal {
    use CertificateError::*;
    let mut cause = error.to_string();
    let remedy = match error.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
        Some(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) => {
            "Give --upstream a name that is among the certificate's subject alternative names"
        }
        Some(Error::InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. },
        )) => "Renew the app's certificate, or set this machine's clock",
        Some(Error::InvalidCertificate(problem)) => {
            if *problem == UnknownIssuer || is_own_authority(problem) {
                cause = "its certificate is not from a trusted authority".to_owned();
            }
            "Give --upstream-ca the authority's certificate, or the app's own if that is self-signed"
        }
        _ => "Check that the app serves TLS on that port and asks for no client certificate, or use http://",
    };
    Refusal { cause, remedy }
}

/// The usual checks. They refuse a certificate that is its own authority, as `openssl req -x509`
/// makes them; here one is accepted if that very certificate is trusted.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

/// rustls has no variant of its own for this. It comes only once the dates have been checked.
fn is_own_authority(problem: &CertificateError) -> bool {
    matches!(problem, CertificateError::Other(other) if format!("{other:?}").contains("CaUsedAsEndEntity"))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chains.verify_server_cert(own, intermediates, name, ocsp, now) {
            Err(Error::InvalidCertificate(problem))
                if is_own_authority(&problem) && self.trusted.iter().any(|trusted| trusted == own) =>
            {
                verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
