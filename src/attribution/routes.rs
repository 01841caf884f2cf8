//! Route names for a service whose routes we were not told.

use std::collections::HashSet;

const MAX_ROUTES: usize = 256;
const MAX_SEGMENTS: usize = 8;

#[derive(Default)]
pub struct Routes(HashSet<String>);

impl Routes {
    /// The path with its variable parts replaced. Only a path that the app `served` can add a
    /// route, so scanners cannot fill the table; past the limit there is no name.
    pub fn name(&mut self, path: &str, served: bool) -> Option<String> {
        let segments: Vec<_> = path.strip_prefix('/')?.split('/').collect();
        let mut route = String::new();
        for segment in segments.iter().take(MAX_SEGMENTS) {
            route.push('/');
            route.push_str(if is_word(segment) { segment } else { "{id}" });
        }
        if segments.len() > MAX_SEGMENTS {
            route.push_str("/*");
        }
        if served && self.0.len() < MAX_ROUTES && !self.0.contains(&route) {
            self.0.insert(route.clone());
        }
        self.0.contains(&route).then_some(route)
    }
}

/// Whether a segment looks written by a programmer: `v1` and `speech2text`, not `42` or a UUID.
fn is_word(segment: &str) -> bool {
    let digits = segment.bytes().filter(u8::is_ascii_digit).count();
    let plain = segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_:".contains(&byte));
    plain && segment.len() <= 32 && digits <= 2 && !segment.starts_with(|c: char| c.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variable_parts_are_replaced() {
        let mut routes = Routes::default();
        for (path, route) in [
            ("/", "/"),
            ("/v1/audio/transcriptions", "/v1/audio/transcriptions"),
            ("/jobs/42/result", "/jobs/{id}/result"),
            ("/jobs/d045873b-08b5-445e-8d8e-58f8f0a47907", "/jobs/{id}"),
            ("/files/my%20talk.wav", "/files/{id}"),
        ] {
            assert_eq!(routes.name(path, true).as_deref(), Some(route));
        }
    }

    #[test]
    fn only_served_paths_add_routes_and_only_so_many() {
        let mut routes = Routes::default();
        assert_eq!(routes.name("/wp-admin", false), None);
        let words = ('a'..='z').flat_map(|a| ('a'..='z').map(move |b| format!("/{a}{b}")));
        assert_eq!(words.filter_map(|path| routes.name(&path, true)).count(), MAX_ROUTES);
        assert_eq!(routes.name("/aa", false).as_deref(), Some("/aa"));
    }
}
