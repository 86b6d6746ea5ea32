//! The memory that tenants can make the agent take: their objects, and their files, which the kernel charges to
//! the writer. One budget covers the node, so that no number of volumes gets the agent killed.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;

/// What a key or a file takes in the agent's own maps, generously.
pub const PER_ENTRY: u64 = 512;

pub struct Budget {
    limit: u64,
    used: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// More than before, for good. It may not take the last quarter of the budget.
    Growth,
    /// Room for new content beside the old, for a moment, or for what was there before a restart. So a node that
    /// is full still takes edits.
    Swap,
}

impl Need {
    /// In pages, so that a slightly longer value is no growth.
    pub fn of(before: u64, after: u64) -> Self {
        if after.div_ceil(4096) > before.div_ceil(4096) { Self::Growth } else { Self::Swap }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "there is no room in the {} MiB of memory for this node's live volumes, of which a quarter is kept for edits: \
     run fewer or smaller ones here, or raise the agent's memory limit or its --live-memory",
    .0 >> 20
)]
pub struct OverBudget(u64);

/// A share of the budget, which is given back when it is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Budget {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0) })
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn empty_charge(self: &Arc<Self>) -> Charge {
        Charge { budget: self.clone(), bytes: 0 }
    }
}

impl Charge {
    /// Shrinking is never refused.
    pub fn try_set(&mut self, bytes: u64, need: Need) -> Result<(), OverBudget> {
        let Budget { limit, used } = &*self.budget;
        let ceiling = if need == Need::Growth { limit - limit / 4 } else { *limit };
        let change =
            |used: u64| Some(used - self.bytes + bytes).filter(|new| *new <= ceiling || bytes <= self.bytes);
        used.fetch_update(Relaxed, Relaxed, change).map_err(|_| OverBudget(*limit))?;
        self.bytes = bytes;
        Ok(())
    }

    pub fn try_resize(&mut self, bytes: u64) -> Result<(), OverBudget> {
        self.try_set(bytes, Need::of(self.bytes, bytes))
    }

    /// For memory that is taken already.
    pub fn set(&mut self, bytes: u64) {
        // Unsigned arithmetic wraps, so this subtracts too.
        self.budget.used.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        self.bytes = bytes;
    }

    /// Moves the cost of a value from this charge to the value, where it stays until the last clone has gone.
    pub fn attach_to(&mut self, value: Bytes) -> Bytes {
        let bytes = cost(&value).min(self.bytes);
        self.bytes -= bytes;
        Bytes::from_owner(Charged { value, _charge: Self { budget: self.budget.clone(), bytes } })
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
    fn a_full_node_refuses_growth_and_still_takes_an_edit() {
        let budget = Budget::new(100);
        let (mut first, mut second) = (budget.empty_charge(), budget.empty_charge());
        first.try_set(75, Need::Growth).unwrap();
        assert!(second.try_set(1, Need::Growth).is_err());
        first.try_set(100, Need::Swap).unwrap();
        assert!(first.try_set(101, Need::Swap).is_err());
        first.try_set(99, Need::Growth).unwrap();
        assert_eq!(budget.used(), 99);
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
        fn charges_add_up_and_never_pass_the_limit(steps in prop::collection::vec((0..4_usize, 0..80_u64), 0..40)) {
            let budget = Budget::new(100);
            let mut charges = [(); 4].map(|()| budget.empty_charge());
            for (index, bytes) in steps {
                let _ = charges[index].try_set(bytes, if bytes > 40 { Need::Growth } else { Need::Swap });
                prop_assert_eq!(budget.used(), charges.iter().map(|charge| charge.bytes).sum::<u64>());
                prop_assert!(budget.used() <= 100);
            }
            drop(charges);
            prop_assert_eq!(budget.used(), 0);
        }
    }
}
