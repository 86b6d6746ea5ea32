//! Noticing that a node's agent has gone. What it last wrote says nothing about the present, so the controller
//! says so in its place.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;

use crate::{
    api::{AGENT_UNREACHABLE, Condition, FlexNode, FlexNodeStatus, Problem},
    controller::Pass,
};

/// An agent that is restarted or upgraded is back within this.
const GRACE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Liveness {
    /// By node, since when its agent has been unreachable.
    since: BTreeMap<String, Instant>,
    /// By node, when the controller last wrote its condition.
    written: BTreeMap<String, Instant>,
}

impl Liveness {
    pub fn keep_only(&mut self, is_node: impl Fn(&String) -> bool) {
        self.since.retain(|name, _| is_node(name));
        self.written.retain(|name, _| is_node(name));
    }

    /// Whether the agent has been unreachable for longer than a restart takes.
    pub fn is_lost(
        &mut self,
        name: &str,
        is_reachable: bool,
        flex_node: Option<&FlexNode>,
        pass: &mut Pass,
    ) -> bool {
        if is_reachable {
            self.since.remove(name);
            self.written.remove(name);
            return false;
        }
        let due = *self.since.entry(name.to_owned()).or_insert_with(Instant::now) + GRACE;
        if due > Instant::now() {
            pass.again_at(due);
        }
        // A write that failed, or that an old agent has undone, is made again.
        if let Some(again) =
            self.written.get(name).map(|written| *written + GRACE).filter(|again| *again > Instant::now())
        {
            pass.again_at(again + Duration::from_secs(1));
        }
        // An earlier leader may have waited already.
        due <= Instant::now()
            || flex_node.and_then(FlexNode::ready).is_some_and(|ready| ready.reason == AGENT_UNREACHABLE)
    }

    /// The status to write, if the node's `Ready` is no longer true to the facts.
    pub fn correction(&mut self, name: &str, is_lost: bool, flex_node: &FlexNode) -> Option<FlexNodeStatus> {
        let (ready, mut status) = (flex_node.ready()?, flex_node.status.clone()?);
        status.conditions.retain(|condition| condition.kind != ready.kind);
        match (is_lost, ready.reason == AGENT_UNREACHABLE) {
            // Only the agent can say what holds now, and it does so when it finds the condition gone.
            (false, true) => Some(status),
            (true, false) if ready.holds("Ready") => {
                // The first release's agent writes its own condition back at once, and must not be fought with.
                let is_due = |written: &Instant| written.elapsed() > GRACE;
                if !self.written.get(name).is_none_or(is_due) {
                    return None;
                }
                self.written.insert(name.to_owned(), Instant::now());
                status.ready_drivers = format!("0/{}", flex_node.spec.drivers.len());
                let message = "The node or its agent's pod has not been Ready for a minute: see kubectl get pods -n \
                               flexor-system -o wide";
                status.conditions.insert(
                    0,
                    Condition::new(
                        "Ready",
                        false,
                        Problem::new(AGENT_UNREACHABLE, message),
                        None,
                        Timestamp::now(),
                    ),
                );
                Some(status)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ready_is_withdrawn_after_the_grace_and_given_back_to_the_agent() {
        let (mut liveness, mut pass, mut node) =
            (Liveness::default(), Pass::default(), FlexNode::new("n", Default::default()));
        let serving = Condition::new("Ready", true, Problem::new("Serving", ""), None, Timestamp::UNIX_EPOCH);
        node.status = Some(FlexNodeStatus { conditions: vec![serving], ..Default::default() });
        assert!(!liveness.is_lost("n", false, Some(&node), &mut pass) && pass.due.is_some());
        assert_eq!(liveness.correction("n", false, &node), None);

        liveness.since.insert("n".into(), Instant::now() - GRACE);
        assert!(liveness.is_lost("n", false, Some(&node), &mut pass));
        node.status = liveness.correction("n", true, &node);
        assert_eq!(
            node.ready().map(|ready| (&*ready.status, &*ready.reason)),
            Some(("False", AGENT_UNREACHABLE))
        );
        assert!(Liveness::default().is_lost("n", false, Some(&node), &mut pass));
        assert_eq!(liveness.correction("n", true, &node), None);

        assert!(!liveness.is_lost("n", true, Some(&node), &mut pass));
        assert_eq!(liveness.correction("n", false, &node).unwrap().conditions, []);
    }
}
