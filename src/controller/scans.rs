//! Some decisions look at all nodes, or at all claims of a namespace. Thousands of keys may wait for the same one, so
//! they share its result for a moment, and look again after a delay in place of following every object.

use std::time::Duration;

use super::{cache::Term, planner::Planner, tasks::can_call};

/// A result is shared for this long for each object that it took, which is many times as long as the look itself.
const LIFE_PER_LOOK: Duration = Duration::from_micros(100);
/// The delay grows with the time that the key has waited.
const DELAYS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(15)];

impl<'a, S> Planner<'a, S> {
    /// `name` says what is checked. The error is for people.
    pub fn check_rarely(
        &mut self,
        name: &str,
        check: impl FnOnce() -> Result<(), String>,
    ) -> Result<(), String> {
        let verdict = self.recall(name).unwrap_or_else(|| {
            let (verdict, looks) = self.snapshot.untracked(check);
            self.remember(name, verdict.clone(), looks);
            verdict
        });
        verdict.inspect_err(|_| self.look_again())
    }

    /// Returns a node that can call the driver, and is allowed. Keys with the same `rule` must allow the same nodes.
    /// The choice is random, which spreads the work, and lets another node try after a failure.
    pub fn find_node(
        &mut self,
        driver: &str,
        rule: &str,
        is_allowed: impl Fn(&str) -> bool,
    ) -> Option<&'a str> {
        let (snapshot, name) = (self.snapshot, format!("{driver} {rule}"));
        let is_able = |node: &&str| can_call(node, driver, snapshot) && is_allowed(node);
        let serving = || snapshot.flex_nodes.keys_with(Term::Driver(driver));
        if self.recall(&name).is_none() {
            let (found, looks) = snapshot.untracked(|| {
                let mut nodes = Vec::from_iter(serving());
                fastrand::shuffle(&mut nodes);
                nodes.into_iter().find(is_able)
            });
            // This second look makes the plan depend on the chosen node.
            if found.is_some() {
                return found.filter(is_able);
            }
            self.remember(&name, Ok(()), looks);
        }
        // A driver or an agent that becomes ready ends the wait at once.
        drop(serving());
        snapshot.agents.depend_on_all();
        self.look_again();
        None
    }

    fn recall(&self, name: &str) -> Option<Result<(), String>> {
        let scans = self.shared.scans.borrow();
        let (expiry, verdict) = scans.get(name)?;
        (*expiry > self.now).then(|| verdict.clone())
    }

    fn remember(&self, name: &str, verdict: Result<(), String>, looks: u32) {
        let mut scans = self.shared.scans.borrow_mut();
        scans.retain(|_, (expiry, _)| *expiry > self.now);
        // A small scan is not worth a stale answer.
        if looks > 200 && !self.snapshot.is_stale() {
            scans.insert(name.to_owned(), (self.now + LIFE_PER_LOOK * looks, verdict));
        }
    }

    fn look_again(&mut self) {
        let waited = self.now - self.retry("scan").since;
        self.has_come(self.now + (waited / 4).clamp(DELAYS[0], DELAYS[1]));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use serde_json::json;

    use super::*;
    use crate::controller::{cache::Snapshot, keys::Job, planner::Shared};

    #[test]
    fn a_large_scan_is_made_once_for_many_keys_and_none_of_them_follows_its_objects() {
        let claim = |number| json!({"metadata": {"name": format!("{number}"), "namespace": "a"}, "spec": {"volumeName": "none"}});
        let snapshot =
            Snapshot::of(|kind| (0..500).filter(|_| kind == "claims").map(claim).collect());
        let (shared, began, mut scans) = (Shared::default(), Instant::now(), 0);
        for now in [began, began, began + Duration::from_secs(1)] {
            let mut planner = Planner::<()>::new(
                &Job::Provision.key("1"),
                &snapshot,
                &shared,
                Default::default(),
                now,
            );
            let verdict = planner.check_rarely("a", || {
                scans += 1;
                Err(snapshot
                    .claims
                    .with(Term::Namespace("a"))
                    .count()
                    .to_string())
            });
            assert_eq!(
                (verdict, planner.due),
                (Err("500".to_owned()), Some(now + DELAYS[0]))
            );
            assert!(snapshot.take_reads().topics.len() < 5);
        }
        assert_eq!(scans, 2);
    }
}
