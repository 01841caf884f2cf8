//! Gradio 3 to 6 on the wire.

pub mod bodies;
pub mod route;
pub mod streams;

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

use super::privacy::Salt;

const MAX_APPS: usize = 64;

/// Where an app's API is.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Api {
    /// Right under its root, as far as has been seen: versions 3 and 4.
    Bare,
    /// Under `/gradio_api`, so other paths like its API's are the app's own.
    Prefixed,
}

/// What all exchanges with one upstream share.
pub struct Site {
    pub salt: Salt,
    /// Paths under which a Gradio app has answered. Before version 5 its routes have no
    /// prefix, and `/upload` or `/api/x` could be any service's.
    roots: RwLock<HashMap<String, Api>>,
}

impl Site {
    pub fn new(salt: Salt) -> Self {
        Self { salt, roots: RwLock::default() }
    }

    pub fn app_at(&self, root: &str) -> Option<Api> {
        self.roots.read().unwrap_or_else(PoisonError::into_inner).get(root).copied()
    }

    pub fn found_app(&self, root: &str, api: Api) {
        if self.app_at(root) < Some(api) {
            let mut roots = self.roots.write().unwrap_or_else(PoisonError::into_inner);
            if roots.len() < MAX_APPS || roots.contains_key(root) {
                roots.insert(root.to_owned(), api);
            }
        }
    }
}
