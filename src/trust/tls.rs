//! rustls configurations that judge their peers with [`assess`].

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::client::ResolvesClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};

pub use super::provider::provider;
use super::signature::{Algorithm, HANDSHAKE_SCHEMES};
use super::{Assessment, Bundle, Certificate, Identity, Purpose, assess};

/// Judges one handshake's server, and remembers what it saw.
#[derive(Debug, Default)]
pub struct ServerVerifier {
    bundle: Bundle,
    pub name: String,
    seen: Mutex<Option<Assessment>>,
    wants_client_certificate: AtomicBool,
    /// Puts the cause in the handshake's error, for a caller that does not read the assessment.
    explains: bool,
    /// The handshake goes on whatever the chain is. The caller must heed the assessment, and send nothing.
    only_looks: bool,
}

/// Presents the identity, if there is one, and tells the verifier that it was asked for.
#[derive(Debug)]
struct ClientCertificate(Arc<ServerVerifier>, Option<Arc<CertifiedKey>>);

impl ServerVerifier {
    pub fn new(bundle: Bundle, name: &str) -> Arc<Self> {
        Arc::new(Self { bundle, name: name.into(), ..Self::default() })
    }

    /// A verifier for probes. It finishes every handshake, since an aborted one is logged as an
    /// error by the server.
    pub fn looking(bundle: Bundle, name: &str) -> Arc<Self> {
        Arc::new(Self { bundle, name: name.into(), only_looks: true, ..Self::default() })
    }

    pub fn explaining(bundle: Bundle, name: &str) -> Arc<Self> {
        Arc::new(Self { bundle, name: name.into(), explains: true, ..Self::default() })
    }

    pub fn wants_client_certificate(&self) -> bool {
        self.wants_client_certificate.load(Relaxed)
    }

    pub fn take_assessment(&self) -> Option<Assessment> {
        self.seen.lock().take()
    }

    pub fn client_config(
        self: &Arc<Self>,
        identity: Option<&Identity>,
        alpn: &[&[u8]],
    ) -> Result<ClientConfig, Error> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let builder = builder.dangerous().with_custom_certificate_verifier(self.clone());
        let resolver =
            ClientCertificate(self.clone(), identity.map(|identity| identity.certified.clone()));
        let mut config = builder.with_client_cert_resolver(Arc::new(resolver));
        // A resumed session shows no certificate, and so would hide a bad one.
        config.resumption = rustls::client::Resumption::disabled();
        config.alpn_protocols = alpn.iter().map(|protocol| protocol.to_vec()).collect();
        Ok(config)
    }
}

impl ResolvesClientCert for ClientCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.0.wants_client_certificate.store(true, Relaxed);
        self.1.clone()
    }

    fn has_certs(&self) -> bool {
        self.1.is_some()
    }
}

/// Who may call the guard.
#[derive(Clone, Debug, PartialEq)]
pub struct ClientAuth {
    pub bundle: Bundle,
    /// The Common Names that may call. If it is empty, any may.
    pub names: Vec<String>,
}

pub fn server_config(
    identity: &Identity,
    clients: Option<&ClientAuth>,
) -> Result<ServerConfig, Error> {
    let builder =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = match clients {
        Some(clients) => builder.with_client_cert_verifier(Arc::new(clients.clone())),
        None => builder.with_no_client_auth(),
    };
    let mut config =
        builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(identity.certified.clone())));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    // The apiserver never resumes, and a resumed session would skip the client's check.
    config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// Both verifier traits ask for the same three methods.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_handshake(message, cert, signed, |_| true)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_handshake(message, cert, signed, |algorithm| {
                !matches!(algorithm, Algorithm::RsaPkcs1(_))
            })
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            HANDSHAKE_SCHEMES.iter().map(|(scheme, _)| *scheme).collect()
        }
    };
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let served: Vec<_> = [leaf].into_iter().chain(rest).collect();
        let assessment =
            assess(&served, &self.bundle, Purpose::Server { name: &self.name }, Timestamp::now());
        if self.explains
            && let Some(problem) = &assessment.problem
        {
            return Err(Error::General(format!("its certificate is not trusted: {problem}")));
        }
        let goes_on = assessment.problem.is_none() || self.only_looks;
        *self.seen.lock() = Some(assessment);
        // rustls sends this error as `bad_certificate`, which is Go's alert for every such fault.
        goes_on.then(ServerCertVerified::assertion).ok_or(CertificateError::BadEncoding.into())
    }

    handshake_signatures!();
}

impl ClientCertVerifier for ClientAuth {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let served: Vec<_> = [leaf].into_iter().chain(rest).collect();
        if let Some(problem) =
            assess(&served, &self.bundle, Purpose::Client, Timestamp::now()).problem
        {
            return Err(Error::General(problem.to_string()));
        }
        let name = Certificate::parse(leaf).ok().and_then(|leaf| leaf.subject.common_name);
        let name = name.unwrap_or_default();
        if !self.names.is_empty() && !self.names.contains(&name) {
            return Err(Error::General(format!("the client \"{name}\" is not in tls.clientNames")));
        }
        Ok(ClientCertVerified::assertion())
    }

    handshake_signatures!();
}

fn verify_handshake(
    message: &[u8],
    der: &[u8],
    signed: &DigitallySignedStruct,
    allowed: fn(Algorithm) -> bool,
) -> Result<HandshakeSignatureValid, Error> {
    let certificate = Certificate::parse(der).map_err(|_| CertificateError::BadEncoding)?;
    let offered = HANDSHAKE_SCHEMES
        .iter()
        .find(|(scheme, algorithm)| *scheme == signed.scheme && allowed(*algorithm));
    let (_, algorithm) =
        offered.ok_or(rustls::PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
    let verified = certificate.key.verify(*algorithm, message, signed.signature());
    verified.map_err(|_| CertificateError::BadSignature)?;
    Ok(HandshakeSignatureValid::assertion())
}
