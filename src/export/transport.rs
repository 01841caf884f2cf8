//! Builds the OTLP exporter from the `OTEL_*` variables, adding those that the crate does not read.

use std::time::Duration;

use opentelemetry_otlp::tonic_types::transport::{Certificate, ClientTlsConfig, Identity};
use opentelemetry_otlp::{
    ExporterBuildError, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{name} is {value:?}. Use {allowed}")]
    Value { name: String, value: String, allowed: &'static str },
    #[error("{name} names {path:?}, which {problem}. Give the path of a PEM file")]
    File { name: String, path: String, problem: String },
    #[error(
        "only one of OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY is set. Set both"
    )]
    HalfIdentity,
    #[error("cannot set up TLS for the exporter: {0}. Check the OTEL_EXPORTER_OTLP_*CERTIFICATE files")]
    Tls(#[from] reqwest::Error),
    #[error("cannot set up the exporter: {0}. Check the OTEL_EXPORTER_OTLP_* variables")]
    Build(#[from] ExporterBuildError),
}

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The name and value of an exporter setting. The one for traces wins.
fn setting(suffix: &str) -> Option<(String, String)> {
    let names = [format!("OTEL_EXPORTER_OTLP_TRACES_{suffix}"), format!("OTEL_EXPORTER_OTLP_{suffix}")];
    names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
}

pub fn has_endpoint() -> bool {
    setting("ENDPOINT").is_some()
}

fn choice(suffix: &str, choices: &[&str], allowed: &'static str) -> Result<Option<String>, Error> {
    match setting(suffix) {
        Some((name, value)) if !choices.contains(&value.to_lowercase().as_str()) => {
            Err(Error::Value { name, value, allowed })
        }
        found => Ok(found.map(|(_, value)| value.to_lowercase())),
    }
}

fn pem(suffix: &str) -> Result<Option<Vec<u8>>, Error> {
    let Some((name, path)) = setting(suffix) else { return Ok(None) };
    match std::fs::read(&path) {
        Ok(content) if memchr::memmem::find(&content, b"-----BEGIN ").is_some() => Ok(Some(content)),
        Ok(_) => Err(Error::File { name, path, problem: "is not PEM".to_owned() }),
        Err(error) => Err(Error::File { name, path, problem: format!("cannot be read ({error})") }),
    }
}

/// Which exporters are switched on.
pub struct Exporters {
    pub otlp: bool,
    pub console: bool,
}

pub fn exporters() -> Result<Exporters, Error> {
    let chosen = variable("OTEL_TRACES_EXPORTER").unwrap_or_else(|| "otlp".to_owned()).to_lowercase();
    let names: Vec<_> = chosen.split(',').map(str::trim).collect();
    if names.iter().any(|name| !["otlp", "console", "none"].contains(name)) {
        let name = "OTEL_TRACES_EXPORTER".to_owned();
        return Err(Error::Value { name, value: chosen, allowed: "otlp, console or none" });
    }
    let disabled = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    Ok(Exporters { otlp: !disabled && names.contains(&"otlp"), console: names.contains(&"console") })
}

pub struct Transport {
    pub exporter: SpanExporter,
    /// Safe to print: without credentials, path or query.
    pub endpoint: String,
    /// The local port that is used because no endpoint is set.
    pub default_port: Option<u16>,
}

/// Must not be called from async code. gRPC runs on `runtime`, which has to outlive the exporter.
pub fn build(runtime: &tokio::runtime::Handle) -> Result<Transport, Error> {
    let protocol =
        choice("PROTOCOL", &["grpc", "http/protobuf", "http/json"], "grpc, http/protobuf or http/json")?;
    choice("COMPRESSION", &["gzip", "none"], "gzip or none")?;
    let is_grpc = protocol.as_deref() == Some("grpc");
    let port = if is_grpc { 4317 } else { 4318 };
    let configured = setting("ENDPOINT");
    let default_port = configured.is_none().then_some(port);
    let (name, url) = configured.unwrap_or_else(|| (String::new(), format!("http://localhost:{port}")));
    let (scheme, rest) = url.split_once("://").unwrap_or(("", &url));
    let host =
        rest.split(['/', '?']).next().and_then(|authority| authority.rsplit('@').next()).unwrap_or_default();
    let endpoint = if scheme.is_empty() { host.to_owned() } else { format!("{scheme}://{host}") };
    if !is_grpc && !matches!(scheme, "http" | "https") {
        return Err(Error::Value { name, value: endpoint, allowed: "a URL such as http://localhost:4318" });
    }

    let authority = pem("CERTIFICATE")?;
    let identity = match (pem("CLIENT_CERTIFICATE")?, pem("CLIENT_KEY")?) {
        (Some(certificate), Some(key)) => Some((certificate, key)),
        (None, None) => None,
        _ => return Err(Error::HalfIdentity),
    };
    let timeout =
        setting("TIMEOUT").and_then(|(_, ms)| ms.parse().ok()).map_or(DEFAULT_TIMEOUT, Duration::from_millis);

    let exporter = if is_grpc {
        let _within = runtime.enter();
        let mut builder = SpanExporter::builder().with_tonic().with_timeout(timeout);
        let insecure = setting("INSECURE").is_some_and(|(_, value)| value.eq_ignore_ascii_case("true"));
        if scheme == "https" || (scheme.is_empty() && !insecure) {
            let mut tls = match authority {
                Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
                None => ClientTlsConfig::new().with_native_roots(),
            };
            if let Some((certificate, key)) = identity {
                tls = tls.identity(Identity::from_pem(certificate, key));
            }
            builder = builder.with_tls_config(tls);
        }
        builder.build()?
    } else {
        let mut client = reqwest::blocking::Client::builder().timeout(timeout);
        match authority {
            Some(pem) => client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?),
            // Plain HTTP must work in an image that has no root certificates.
            None if scheme == "http" => client = client.tls_certs_only([]),
            None => {}
        }
        if let Some((certificate, key)) = identity {
            client =
                client.identity(reqwest::Identity::from_pem(&[certificate, b"\n".to_vec(), key].concat())?);
        }
        // Many GPU hosts set `http_proxy` for downloads, and it cannot reach this machine.
        if ["localhost", "127.", "[::1]"].iter().any(|local| host.starts_with(local)) {
            client = client.no_proxy();
        }
        SpanExporter::builder().with_http().with_timeout(timeout).with_http_client(client.build()?).build()?
    };
    Ok(Transport { exporter, endpoint, default_port })
}
