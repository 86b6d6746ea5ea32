//! Limits the copies that run at once on a node. Namespaces take turns, since each may have only half of the places.

use tokio::sync::{OwnedMutexGuard, Semaphore, SemaphorePermit};

use crate::support::Locks;

const AT_ONCE: usize = 4;

/// A node has these once for reading and once for receiving, so two nodes that copy to each other never wait in a circle.
pub struct Turns {
    places: Semaphore,
    of_namespaces: Locks,
}

impl Default for Turns {
    fn default() -> Self {
        Self {
            places: Semaphore::new(AT_ONCE),
            of_namespaces: Locks::default(),
        }
    }
}

impl Turns {
    pub async fn take(
        &self,
        namespace: &str,
    ) -> (OwnedMutexGuard<()>, Option<SemaphorePermit<'_>>) {
        let [one, other] = [0, 1].map(|number| format!("{number} {namespace}"));
        let own = tokio::select! {
            own = self.of_namespaces.take(&one) => own,
            own = self.of_namespaces.take(&other) => own,
        };
        (own, self.places.acquire().await.ok())
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_namespace_with_many_copies_leaves_places_for_another() {
        let turns = Turns::default();
        let take = |namespace| turns.take(namespace).now_or_never();
        let taken = ["a", "a", "a", "b", "c", "d"].map(take);
        assert_eq!(
            taken.each_ref().map(Option::is_some),
            [true, true, false, true, true, false]
        );
    }
}
