//! The OpenTelemetry conventions for a gRPC server span.

use super::http;
use crate::attribution::routes::Routes;
use crate::model::{Attributes, End, GrpcStatus, Request, Response, attr};

/// Sets the attributes and returns the span's name.
pub fn describe(
    request: &Request,
    response: Option<&Response>,
    routes: &mut Routes,
    attributes: &mut Attributes,
) -> String {
    let status = response.and_then(|response| response.grpc_status);
    let served = response.is_some_and(|response| {
        response.status == Some(200)
            && response.end != End::Unreachable
            && (response.end != End::Broken || response.response_bytes > 0)
            && !matches!(status, Some(GrpcStatus::UNIMPLEMENTED | GrpcStatus::UNAUTHENTICATED))
    });
    let method = routes.rpc_name(&request.path, served);
    attributes.set(attr::RPC_SYSTEM, "grpc");
    attributes.set(attr::RPC_METHOD, method.unwrap_or("_OTHER"));
    attributes
        .set_known(attr::RPC_METHOD_ORIGINAL, method.is_none().then(|| request.path.trim_start_matches('/')));
    attributes.set_known(attr::RPC_STATUS_CODE, status.map(GrpcStatus::name));
    http::describe_peers(request, attributes);
    method.unwrap_or("grpc").to_owned()
}
