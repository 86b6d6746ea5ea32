//! Limits the unanswered publish requests of each namespace. A pod may have thousands of volumes
//! that all wait, and each request keeps a connection, its attributes and its Secret in memory.

use std::{collections::BTreeMap, sync::Mutex};

use tonic::Status;

use crate::{support::lock, volumes::request::Publish};

/// The memory for the buffers of one connection.
const PER_REQUEST: usize = 64 << 10;
const PER_ENTRY: usize = 64;
/// The content is in memory three times: in the request, the driver's argument, and the
/// supervisor's input.
const COPIES: usize = 3;
/// This allows about 256 ordinary requests.
const PER_NAMESPACE: usize = 18 << 20;

static BY_NAMESPACE: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

/// One request's share of its namespace's limit. Dropping this value releases the share.
pub struct Pending {
    namespace: String,
    bytes: usize,
}

impl Pending {
    pub fn admit(request: &Publish) -> Result<Self, Status> {
        let attributes = request
            .attributes
            .iter()
            .map(|(key, value)| key.len() + value.len());
        let secrets = request
            .context
            .secrets
            .0
            .iter()
            .map(|(key, value)| key.len() + value.len());
        let content: usize = attributes
            .chain(secrets)
            .map(|bytes| bytes + PER_ENTRY)
            .sum();
        Self::take(&request.context.pod.namespace, PER_REQUEST + COPIES * content).ok_or_else(|| {
            Status::resource_exhausted(
                "too many of this namespace's volumes are waiting to be mounted on this node, so this one is tried \
                 later: find out what they wait for with flexor volumes",
            )
        })
    }

    fn take(namespace: &str, bytes: usize) -> Option<Self> {
        let mut all = lock(&BY_NAMESPACE);
        let used = all.entry(namespace.to_owned()).or_default();
        // A namespace's first request is admitted whatever its size, so that an oversized request
        // gets its own specific error.
        if *used > 0 && *used + bytes > PER_NAMESPACE {
            return None;
        }
        *used += bytes;
        Some(Self {
            namespace: namespace.to_owned(),
            bytes,
        })
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let mut all = lock(&BY_NAMESPACE);
        match all
            .remove(&self.namespace)
            .unwrap_or(0)
            .saturating_sub(self.bytes)
        {
            0 => {}
            rest => _ = all.insert(std::mem::take(&mut self.namespace), rest),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_at_its_limit_does_not_block_other_namespaces() {
        let mut waiting: Vec<Pending> =
            std::iter::from_fn(|| Pending::take("greedy", PER_REQUEST)).collect();
        assert_eq!(waiting.len(), 288);
        assert!(Pending::take("modest", 2 * PER_NAMESPACE).is_some());
        waiting.pop();
        assert!(Pending::take("greedy", PER_REQUEST).is_some());
        drop(waiting);
        // Other tests in this process have namespaces of their own.
        let left = lock(&BY_NAMESPACE);
        assert!(!left.contains_key("greedy") && !left.contains_key("modest"));
    }
}
