//! What is wrong, or last went wrong, with each volume. Only in memory: a fault that lasts is found again.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Instant,
};

use super::{abbreviate, lock};

const MESSAGE_LIMIT: usize = 1024;

/// By the volume's target.
#[derive(Clone, Default)]
pub struct Troubles(Arc<Mutex<BTreeMap<PathBuf, Trouble>>>);

#[derive(Clone, Default)]
pub struct Trouble {
    /// It is mounted, but stale or broken.
    pub is_ailing: bool,
    pub last_error: Option<(String, Instant)>,
}

impl Troubles {
    pub fn note(&self, target: &Path, error: &str) {
        let last_error = Some((abbreviate(error, MESSAGE_LIMIT), Instant::now()));
        lock(&self.0).entry(target.to_owned()).or_default().last_error = last_error;
    }

    pub fn set_ailing(&self, target: &Path, is_ailing: bool) {
        let mut troubles = lock(&self.0);
        if is_ailing || troubles.contains_key(target) {
            troubles.entry(target.to_owned()).or_default().is_ailing = is_ailing;
        }
    }

    pub fn of(&self, target: &Path) -> Trouble {
        lock(&self.0).get(target).cloned().unwrap_or_default()
    }

    pub fn targets(&self) -> Vec<PathBuf> {
        lock(&self.0).keys().cloned().collect()
    }

    pub fn forget(&self, target: &Path) {
        lock(&self.0).remove(target);
    }
}
