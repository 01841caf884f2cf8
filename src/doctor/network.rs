//! The sidecar, the app and the collector.

use std::path::Path;

use super::verdict::Verdict;
use crate::export::transport::{self, Transport, root_cause};
use crate::export::{otlp, resource, variables};
use crate::finder::FIRST_DEFAULT;
use crate::model::{MAX_TEXT_BYTES, clip};
use crate::presence::Presence;
use crate::proxy::knock::{Greeting, knock};
use crate::proxy::{Failure, Target, Upstream, Whereabouts};

pub const UPSTREAM_REMEDY: &str =
    "Start the app, or give --upstream its address, with https:// if it serves TLS";
pub const COLLECTOR_REMEDY: &str = "Check that it runs, and OTEL_EXPORTER_OTLP_ENDPOINT, _PROTOCOL and _HEADERS. \
                                    Port 4317 is usually grpc, and 4318 http/protobuf";

pub fn sidecar(Presence { pid, listen, live, .. }: &Presence) -> Verdict {
    let hook = if live.has_hook {
        "the hook has reported requests"
    } else {
        "the hook has reported no request so far"
    };
    let cost =
        live.overhead().map(|share| format!(". Watching slows them by an estimated {:.1}%", 100.0 * share));
    Verdict::ok(format!("process {pid} listens on {listen}, and {hook}{}", cost.unwrap_or_default()))
}

pub fn loading() -> Verdict {
    Verdict::warning(
        "the running sidecar has not found the app's port",
        "The app may still be loading. If it is ready, give `run` its port as --upstream",
    )
}

pub fn upstream(named: Option<Target>, ca_file: Option<&Path>) -> Verdict {
    let default = || Target { hosts: vec!["127.0.0.1".to_owned()], port: FIRST_DEFAULT, tls_name: None };
    let upstream = match Upstream::new(Whereabouts::fixed(named.clone().unwrap_or_else(default)), ca_file) {
        Ok(upstream) => upstream,
        Err(error) => return Verdict::fault_from(&error.to_string(), UPSTREAM_REMEDY),
    };
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => return Verdict::unchecked(&format!("no connection could be made ({error})")),
    };
    let url = format!("{}/", upstream.whereabouts.target().url());
    match runtime.block_on(knock(&upstream)) {
        Ok(Greeting::Http(status)) if status.is_server_error() => {
            Verdict::warning(format!("{url} answers {status}"), "Look at the app's log")
        }
        Ok(Greeting::Http(status)) => Verdict::ok(format!("{url} answers {status}")),
        Ok(Greeting::GrpcOnly) => Verdict::ok(format!("{url} answers gRPC only")),
        Err(Failure::Unreachable(_)) if named.is_none() => Verdict::warning(
            format!("nothing listens at {url}"),
            "That is as it should be before `run` starts the app. For an app that runs on another port, give --upstream",
        ),
        Err(Failure::Unreachable(error)) => {
            Verdict::fault(format!("cannot connect to {url}: {error}"), UPSTREAM_REMEDY)
        }
        Err(Failure::Insecure(refusal)) => {
            Verdict::fault(format!("no secure connection to {url}: {}", refusal.cause), refusal.remedy)
        }
        Err(Failure::Broken(error)) => {
            Verdict::fault(format!("no HTTP answer from {url}: {}", root_cause(&error)), UPSTREAM_REMEDY)
        }
    }
}

/// Sends an empty batch through the real exporter, which tries the protocol, TLS and the headers.
pub fn collector() -> Verdict {
    let misconfigured =
        |error: &dyn std::error::Error| Verdict::fault_from(&error.to_string(), "Check the OTEL_* variables");
    match transport::exporters() {
        Ok(exporters) if exporters.otlp => {}
        Ok(_) => return Verdict::ok("export is switched off by OTEL_TRACES_EXPORTER or OTEL_SDK_DISABLED"),
        Err(error) => return misconfigured(&error),
    }
    let runtime = match tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => return Verdict::unchecked(&format!("no thread could be started ({error})")),
    };
    let Transport { exporter, endpoint, default_port } =
        match otlp::Exporter::from_env(runtime.handle(), &resource::service()) {
            Ok(transport) => transport,
            Err(error) => return misconfigured(&error),
        };
    if default_port.is_some_and(|port| !transport::listens_locally(port)) {
        return Verdict::warning(
            format!("nothing listens at {endpoint}, so no trace is exported"),
            "The history and the dashboard need none. For traces, start one or set OTEL_EXPORTER_OTLP_ENDPOINT",
        );
    }
    match exporter.send_nothing() {
        Ok(()) => match variables::ignored().into_iter().next() {
            Some(ignored) => Verdict::warning(ignored.problem, ignored.remedy),
            None => Verdict::ok(format!("{endpoint} accepts an empty batch")),
        },
        Err(error) => Verdict::fault(
            format!("cannot export to {endpoint}: {}", clip(&error, MAX_TEXT_BYTES)),
            COLLECTOR_REMEDY,
        ),
    }
}
