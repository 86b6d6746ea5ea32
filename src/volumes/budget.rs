//! Limits the memory that tenants can make the agent use, for their API objects and for their
//! files, which the kernel charges to the process that writes them. One budget covers the whole
//! node, so that no number of volumes gets the agent killed, and no namespace can use all of it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use bytes::Bytes;

use crate::{support::lock, telemetry::metrics};

/// A generous estimate of the bytes that one key or file uses in the agent's own maps.
pub const PER_ENTRY: u64 = 512;

// These are in sixteenths of the budget.
const NODE_GROWTH: u64 = 12;
const NAMESPACE_GROWTH: u64 = 10;
const NAMESPACE_SWAP: u64 = 13;
/// A namespace that uses no more than this may grow until the node's usage reaches
/// [`SMALL_NAMESPACE_GROWTH`]. No single namespace can use that much, so a small namespace finds
/// room whatever one other namespace does.
const SMALL_NAMESPACE: u64 = 1;
const SMALL_NAMESPACE_GROWTH: u64 = 14;

/// A handle to the node's budget, which charges memory to one namespace.
#[derive(Clone)]
pub struct Budget {
    ledger: Arc<Mutex<Ledger>>,
    /// `None` for memory that does not belong to a single namespace.
    namespace: Option<Arc<str>>,
}

struct Ledger {
    limit: u64,
    used: u64,
    by_namespace: HashMap<Arc<str>, u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// A lasting increase. It may not use the part of the budget that is reserved for edits.
    Growth,
    /// Temporary room for new content beside the old, or room for content that existed before a
    /// restart. This may use the reserved part, so a full node still accepts edits.
    Replacement,
}

impl Need {
    /// Returns the need of a volume that is starting. A volume that was mounted before a restart
    /// already had its memory, so it does not count as growth.
    pub fn at_start(is_adopted: bool) -> Self {
        if is_adopted {
            Self::Replacement
        } else {
            Self::Growth
        }
    }

    /// Compares the sizes in pages, so that a slightly longer value does not count as growth.
    pub fn of(before: u64, after: u64) -> Self {
        if after.div_ceil(4096) > before.div_ceil(4096) {
            Self::Growth
        } else {
            Self::Replacement
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "there is no room in the {} MiB of memory for this node's live volumes, {}: run fewer or smaller ones here, \
     or raise the agent's memory limit or its --live-memory",
    .limit >> 20,
    if *.is_own_share { "of which one namespace may fill five eighths" } else { "of which a quarter is kept for edits" }
)]
pub struct OverBudget {
    limit: u64,
    is_own_share: bool,
}

/// A share of the budget, which is given back when it is dropped.
pub struct Charge {
    budget: Budget,
    bytes: u64,
}

impl Budget {
    pub fn new(limit: u64) -> Self {
        let ledger = Ledger {
            limit,
            used: 0,
            by_namespace: HashMap::new(),
        };
        Self {
            ledger: Arc::new(Mutex::new(ledger)),
            namespace: None,
        }
    }

    pub fn of(&self, namespace: &str) -> Self {
        Self {
            ledger: self.ledger.clone(),
            namespace: Some(namespace.into()),
        }
    }

    /// Returns the bytes in use on the whole node.
    pub fn used(&self) -> u64 {
        lock(&self.ledger).used
    }

    /// Charges for memory that will be kept. Returns `None` if the budget has no room for it.
    pub fn try_charge(&self, bytes: u64) -> Option<Charge> {
        let mut charge = self.empty_charge();
        charge.try_set(bytes, Need::Growth).ok().map(|()| charge)
    }

    /// Adds the use and the size of the budget to the metrics.
    pub fn export_metrics(&self) {
        let (own, limit) = (self.clone(), lock(&self.ledger).limit);
        metrics::gauge(
            "live_memory_bytes",
            "What live volumes and their sources take",
            move || vec![(vec![], own.used())],
        );
        metrics::gauge("live_memory_limit_bytes", "What they may take", move || {
            vec![(vec![], limit)]
        });
    }

    pub fn empty_charge(&self) -> Charge {
        Charge {
            budget: self.clone(),
            bytes: 0,
        }
    }
}

impl Ledger {
    fn check(&self, namespace: Option<&Arc<str>>, more: u64, need: Need) -> Result<(), OverBudget> {
        let part = |sixteenths: u64| self.limit / 16 * sixteenths;
        let own = namespace.map(|namespace| self.by_namespace.get(namespace).unwrap_or(&0) + more);
        let (for_namespace, for_node) = match need {
            Need::Growth if own.is_some_and(|own| own <= part(SMALL_NAMESPACE)) => {
                (self.limit, part(SMALL_NAMESPACE_GROWTH))
            }
            Need::Growth => (part(NAMESPACE_GROWTH), part(NODE_GROWTH)),
            Need::Replacement => (part(NAMESPACE_SWAP), self.limit),
        };
        let is_own_share = own.is_some_and(|own| own > for_namespace);
        if is_own_share || self.used + more > for_node {
            return Err(OverBudget {
                limit: self.limit,
                is_own_share,
            });
        }
        Ok(())
    }

    fn replace(&mut self, namespace: Option<&Arc<str>>, before: u64, after: u64) {
        self.used = self.used + after - before;
        let Some(namespace) = namespace else { return };
        match self.by_namespace.get(namespace).unwrap_or(&0) + after - before {
            0 => self.by_namespace.remove(namespace),
            own => self.by_namespace.insert(namespace.clone(), own),
        };
    }
}

impl Charge {
    /// Shrinking is never refused.
    pub fn try_set(&mut self, bytes: u64, need: Need) -> Result<(), OverBudget> {
        let (mut ledger, namespace) = (lock(&self.budget.ledger), self.budget.namespace.as_ref());
        if bytes > self.bytes {
            ledger.check(namespace, bytes - self.bytes, need)?;
        }
        ledger.replace(namespace, std::mem::replace(&mut self.bytes, bytes), bytes);
        Ok(())
    }

    pub fn try_resize(&mut self, bytes: u64) -> Result<(), OverBudget> {
        self.try_set(bytes, Need::of(self.bytes, bytes))
    }

    /// Sets the charge without checking the limit. Use it for memory that is already allocated.
    pub fn set(&mut self, bytes: u64) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        lock(&self.budget.ledger).replace(self.budget.namespace.as_ref(), before, bytes);
    }

    /// Like [`Self::set`], but never lowers the charge.
    pub fn raise_to(&mut self, bytes: u64) {
        self.set(self.bytes.max(bytes));
    }

    /// Moves the cost of a value from this charge to the value itself. The cost stays charged until
    /// the last clone of the value is dropped.
    pub fn attach_to(&mut self, value: Bytes) -> Bytes {
        let bytes = cost(&value).min(self.bytes);
        self.bytes -= bytes;
        Bytes::from_owner(Charged {
            value,
            _charge: Self {
                budget: self.budget.clone(),
                bytes,
            },
        })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

pub fn cost(value: &Bytes) -> u64 {
    value.len() as u64 + PER_ENTRY
}

struct Charged {
    value: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.value
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_full_node_refuses_growth_but_accepts_an_edit() {
        let budget = Budget::new(160);
        let (mut first, mut second) = (budget.empty_charge(), budget.empty_charge());
        first.try_set(120, Need::Growth).unwrap();
        assert!(second.try_set(1, Need::Growth).is_err());
        first.try_set(160, Need::Replacement).unwrap();
        assert!(first.try_set(161, Need::Replacement).is_err());
        first.try_set(159, Need::Growth).unwrap();
        assert_eq!(budget.used(), 159);
    }

    #[test]
    fn a_value_is_charged_until_its_last_clone_has_gone() {
        let (budget, value) = (Budget::new(1 << 20), Bytes::from("value"));
        let mut charge = budget.empty_charge();
        charge.set(cost(&value));
        let clone = charge.attach_to(value.clone()).clone();
        drop(charge);
        assert_eq!((budget.used(), &clone), (cost(&value), &value));
        drop(clone);
        assert_eq!(budget.used(), 0);
    }

    proptest! {
        #![proptest_config(crate::support::seeded(500))]
        #[test]
        fn one_namespace_cannot_stop_another_from_starting_or_editing(steps in prop::collection::vec((0..4_usize, 0..120_u64, any::<bool>()), 0..40)) {
            let budget = Budget::new(160);
            let mut charges = [(); 4].map(|()| budget.of("greedy").empty_charge());
            for (index, bytes, is_swap) in steps {
                let _ = charges[index].try_set(bytes, if is_swap { Need::Replacement } else { Need::Growth });
                prop_assert_eq!(budget.used(), charges.iter().map(|charge| charge.bytes).sum::<u64>());
                let mut modest = budget.of("modest").empty_charge();
                prop_assert!(modest.try_set(10, Need::Growth).and(modest.try_set(30, Need::Replacement)).is_ok());
            }
            drop(charges);
            prop_assert_eq!((budget.used(), lock(&budget.ledger).by_namespace.len()), (0, 0));
        }
    }
}
