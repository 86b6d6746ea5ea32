//! This file detects that a node's agent is gone. The status that the agent last wrote is then
//! stale, so the controller marks the FlexNode as not Ready.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use flexor_api::{
    AGENT_UNREACHABLE, Condition, FlexNode, FlexNodeStatus, Problem, VOLUMES_HEALTHY,
};
use k8s_openapi::jiff::Timestamp;

use super::pass::Pass;

/// An agent that is restarted or upgraded comes back within this time.
const GRACE_PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Liveness {
    /// The time when each node's agent became unreachable.
    since: BTreeMap<String, Instant>,
}

impl Liveness {
    pub fn keep_only(&mut self, is_node: impl Fn(&str) -> bool) {
        self.since.retain(|name, _| is_node(name));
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
            return false;
        }
        let due = *self
            .since
            .entry(name.to_owned())
            .or_insert_with(Instant::now)
            + GRACE_PERIOD;
        if due > Instant::now() {
            pass.requeue_at(due);
        }
        // If the condition is already set, an earlier leader has waited for the grace period.
        due <= Instant::now()
            || flex_node
                .and_then(FlexNode::ready)
                .is_some_and(|ready| ready.reason == AGENT_UNREACHABLE)
    }
}

/// Returns the status to write if the FlexNode's `Ready` condition is out of date.
pub fn correction(is_lost: bool, flex_node: &FlexNode, namespace: &str) -> Option<FlexNodeStatus> {
    let (ready, mut status) = (flex_node.ready()?, flex_node.status.clone()?);
    status
        .conditions
        .retain(|condition| condition.kind != ready.kind);
    match (is_lost, ready.reason == AGENT_UNREACHABLE) {
        // Only the agent knows the current state. It writes the condition again when it finds
        // the condition missing.
        (false, true) => Some(status),
        (true, false) if ready.holds("Ready") => {
            status.ready_drivers = format!("0/{}", flex_node.spec.drivers.len());
            let message = format!(
                "The node or its agent's pod has not been Ready for a minute: see kubectl get pods -n {namespace} -o wide"
            );
            for volumes in status
                .conditions
                .iter_mut()
                .filter(|own| own.kind == VOLUMES_HEALTHY)
            {
                let cause = Problem::new(AGENT_UNREACHABLE, "The agent does not report");
                *volumes = Condition {
                    status: "Unknown".to_owned(),
                    ..Condition::new(VOLUMES_HEALTHY, false, cause, None, Timestamp::now())
                };
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ready_turns_false_after_the_grace_period_and_is_cleared_when_the_agent_returns() {
        let (mut liveness, mut pass, mut node) = (
            Liveness::default(),
            Pass::default(),
            FlexNode::new("n", Default::default()),
        );
        let serving = Condition::new(
            "Ready",
            true,
            Problem::new("Serving", ""),
            None,
            Timestamp::UNIX_EPOCH,
        );
        node.status = Some(FlexNodeStatus {
            conditions: vec![serving],
            ..Default::default()
        });
        assert!(!liveness.is_lost("n", false, Some(&node), &mut pass) && pass.due.is_some());
        assert_eq!(correction(false, &node, "storage"), None);

        liveness
            .since
            .insert("n".into(), Instant::now() - GRACE_PERIOD);
        assert!(liveness.is_lost("n", false, Some(&node), &mut pass));
        node.status = correction(true, &node, "storage");
        assert_eq!(
            node.ready().map(|ready| (&*ready.status, &*ready.reason)),
            Some(("False", AGENT_UNREACHABLE))
        );
        assert!(node.ready().unwrap().message.contains("-n storage "));
        assert!(Liveness::default().is_lost("n", false, Some(&node), &mut pass));
        assert_eq!(correction(true, &node, "storage"), None);

        assert!(!liveness.is_lost("n", true, Some(&node), &mut pass));
        assert_eq!(correction(false, &node, "storage").unwrap().conditions, []);
    }
}
