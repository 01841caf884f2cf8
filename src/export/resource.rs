//! What traces and metrics say of where they come from.

use opentelemetry::{InstrumentationScope, Key, KeyValue};
use opentelemetry_sdk::Resource;

/// For a recording, which this machine and this process did not make.
pub fn service() -> Resource {
    with_defaults([])
}

/// For a sidecar, which must be told apart from its replicas.
pub fn instance() -> Resource {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
    let host = host.map(|name| KeyValue::new("host.name", name.trim().to_owned()));
    with_defaults(host.into_iter().chain([KeyValue::new("service.instance.id", random_uuid())]))
}

/// The `OTEL_*` variables win.
fn with_defaults(defaults: impl IntoIterator<Item = KeyValue>) -> Resource {
    let detected = Resource::builder().build();
    let name = detected.get(&Key::from_static_str("service.name"));
    let is_named = name.is_some_and(|name| !name.as_str().starts_with("unknown_service"));
    let unset = defaults.into_iter().filter(|default| detected.get(&default.key).is_none());
    let builder = Resource::builder().with_attributes(unset);
    if is_named { builder } else { builder.with_service_name("gpuspan") }.build()
}

/// Version 4, as the conventions advise.
fn random_uuid() -> String {
    let hex = format!("{:032x}", rand::random::<u128>());
    format!("{}-{}-4{}-a{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

pub fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("gpuspan").with_version(env!("CARGO_PKG_VERSION")).build()
}
