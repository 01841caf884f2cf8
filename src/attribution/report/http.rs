//! The OpenTelemetry conventions for an HTTP server span.

use crate::attribution::routes::Routes;
use crate::model::{Attributes, End, Request, Response, Role, attr};

const KNOWN_METHODS: [&str; 10] =
    ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"];

/// Sets the attributes and returns the span's name.
pub fn describe(
    request: &Request,
    response: Option<&Response>,
    apps_route: Option<String>,
    routes: &mut Routes,
    attributes: &mut Attributes,
) -> String {
    let is_known = KNOWN_METHODS.contains(&request.method.as_str());
    let status = response.and_then(|response| response.status);
    let route = match response {
        Some(response) if response.role != Role::Plain => request.route.clone(),
        _ if apps_route.is_some() => apps_route,
        _ if request.inference_route.is_some() => request.inference_route.clone(),
        _ => {
            let reached = response.is_some_and(|response| response.end != End::Unreachable);
            routes.name(
                &request.path,
                reached && status.is_some_and(|status| !matches!(status, 401 | 403..=405)),
            )
        }
    };
    let method = if is_known { request.method.as_str() } else { "HTTP" };
    let name = route.as_ref().map_or_else(|| method.to_owned(), |route| [method, " ", route].concat());

    attributes.set(attr::METHOD, if is_known { method } else { "_OTHER" });
    attributes.set_known(attr::METHOD_ORIGINAL, (!is_known).then_some(request.method.as_str()));
    attributes.set_known(attr::ROUTE, route);
    attributes.set_known(attr::STATUS_CODE, status);
    attributes.set(attr::URL_SCHEME, &*request.scheme);
    attributes.set(attr::URL_PATH, request.path.as_str());
    attributes.set_known(attr::URL_QUERY, request.query.as_deref());
    describe_peers(request, attributes);
    // What goes through a WebSocket is not counted.
    if let Some(response) = response.filter(|_| status != Some(101)) {
        attributes.set(attr::REQUEST_BODY_SIZE, response.request_bytes);
        attributes.set(attr::RESPONSE_BODY_SIZE, response.response_bytes);
    }
    name
}

/// What the conventions for RPC have too.
pub fn describe_peers(request: &Request, attributes: &mut Attributes) {
    if let Some(authority) =
        request.host.as_deref().and_then(|host| host.parse::<http::uri::Authority>().ok())
    {
        attributes.set(attr::SERVER_ADDRESS, authority.host().trim_matches(['[', ']']));
        attributes.set(
            attr::SERVER_PORT,
            authority.port_u16().unwrap_or(if request.scheme == "https" { 443 } else { 80 }),
        );
    }
    let peer = request.peer.to_string();
    let client = (request.client != request.peer).then(|| request.client.to_string());
    attributes.set(attr::CLIENT_ADDRESS, client.as_deref().unwrap_or(&peer));
    attributes.set(attr::PEER_ADDRESS, peer);
    attributes.set(attr::PEER_PORT, request.peer_port);
    attributes.set(attr::PROTOCOL_VERSION, &*request.version);
    attributes.set_known(attr::USER_AGENT, request.user_agent.as_deref());
}
