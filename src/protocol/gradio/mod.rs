//! Gradio 3 to 6 on the wire.

pub mod bodies;
pub mod route;
pub mod streams;

use std::collections::HashSet;
use std::sync::{PoisonError, RwLock};

use super::privacy::Salt;

const MAX_APPS: usize = 64;

/// What all exchanges with one upstream share.
pub struct Site {
    pub salt: Salt,
    /// Paths under which a Gradio app has answered. Before version 5 its routes have no
    /// prefix, and `/upload` or `/api/x` could be any service's.
    roots: RwLock<HashSet<String>>,
}

impl Site {
    pub fn new(salt: Salt) -> Self {
        Self { salt, roots: RwLock::default() }
    }

    pub fn has_app(&self, root: &str) -> bool {
        self.roots.read().unwrap_or_else(PoisonError::into_inner).contains(root)
    }

    pub fn found_app(&self, root: &str) {
        if !self.has_app(root) {
            let mut roots = self.roots.write().unwrap_or_else(PoisonError::into_inner);
            if roots.len() < MAX_APPS {
                roots.insert(root.to_owned());
            }
        }
    }
}
