//! Deduplicates the content of files that are read back after a restart. Volumes with the same
//! content shared one copy in memory before the restart, and this makes them share it again.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
};

use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::{
    support::lock,
    volumes::budget::{Budget, Charge, Need, OverBudget, PER_ENTRY},
};

type ByHash = Arc<Mutex<BTreeMap<[u8; 32], Weak<Content>>>>;

pub struct Contents {
    budget: Budget,
    by_hash: ByHash,
}

struct Content {
    bytes: Vec<u8>,
    hash: [u8; 32],
    listed_in: ByHash,
    _charge: Charge,
}

struct Shared(Arc<Content>);

impl Contents {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            by_hash: ByHash::default(),
        }
    }

    pub fn share(&self, bytes: Vec<u8>) -> Result<Bytes, OverBudget> {
        let hash = Sha256::digest(&bytes).into();
        let mut by_hash = lock(&self.by_hash);
        if let Some(known) = by_hash.get(&hash).and_then(Weak::upgrade) {
            return Ok(Bytes::from_owner(Shared(known)));
        }
        let mut charge = self.budget.empty_charge();
        charge.try_set(bytes.len() as u64 + PER_ENTRY, Need::Replacement)?;
        let content = Arc::new(Content {
            bytes,
            hash,
            listed_in: self.by_hash.clone(),
            _charge: charge,
        });
        by_hash.insert(hash, Arc::downgrade(&content));
        Ok(Bytes::from_owner(Shared(content)))
    }
}

impl Drop for Content {
    fn drop(&mut self) {
        let mut by_hash = lock(&self.listed_in);
        if by_hash
            .get(&self.hash)
            .is_some_and(|listed| listed.strong_count() == 0)
        {
            by_hash.remove(&self.hash);
        }
    }
}

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_content_is_stored_and_charged_once_and_freed_on_drop() {
        let budget = Budget::new(1500);
        let contents = Contents::new(budget.clone());
        let copies: Vec<Bytes> = (0..100)
            .map(|_| contents.share(vec![1; 500]).unwrap())
            .collect();
        assert_eq!(
            (budget.used(), copies[0].as_ptr()),
            (500 + PER_ENTRY, copies[99].as_ptr())
        );
        assert!(contents.share(vec![2; 500]).is_err());
        drop(copies);
        assert_eq!((budget.used(), lock(&contents.by_hash).len()), (0, 0));
    }
}
