//! This file computes a FlexDriver's status from the state of its nodes. Its functions are pure.

use flexor_api::{
    Condition, DriverReport, FlexDriver, FlexDriverStatus, KubeletPlugin, MountFailures,
    NodeFailure, PULLING_ROOT, Problem, StableRevision, abbreviate,
};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

use super::tags::RESOLVING;

const LISTED_FAILURES: usize = 10;
const KEPT_REVISIONS: usize = 10;
const NAMED_NODES: usize = 5;

/// The rollout progress of one selected node.
pub struct NodeProgress<'a> {
    pub node: &'a str,
    pub is_reachable: bool,
    /// The node has just joined the cluster, so it does not count against the driver's readiness
    /// yet.
    pub is_joining: bool,
    pub granted: &'a str,
    /// The node will get the newest revision, and is waiting for a slot in the budget.
    pub is_queued: bool,
    /// The node was lost while it had a revision other than the stable one, so it keeps its slot in
    /// the budget.
    pub halts_rollout: bool,
    /// The revision passes its probe, but halts the rollout by failing to mount volumes.
    pub mount_failures: Option<&'a MountFailures>,
    pub report: Option<&'a DriverReport>,
}

impl NodeProgress<'_> {
    fn current_report(&self) -> Option<&DriverReport> {
        self.report
            .filter(|report| self.is_reachable && report.observed_revision == self.granted)
    }

    fn is_pulling_root(&self) -> bool {
        self.current_report()
            .is_some_and(|report| report.reason.as_deref() == Some(PULLING_ROOT))
    }

    fn is_ready(&self) -> bool {
        self.current_report().is_some_and(|report| report.ready) && self.mount_failures.is_none()
    }

    fn problem(&self) -> Option<(String, String)> {
        let report = self.current_report().filter(|_| !self.is_pulling_root())?;
        if !report.ready {
            return report.reason.clone().zip(report.message.clone());
        }
        let MountFailures { first, message, .. } = self.mount_failures?;
        let message = format!(
            "the new revision has no volume mounted, and fails to mount {first}: {message}. If the revision is the \
             cause, go back to the earlier spec. If not, correct that volume, or mount another one with this revision"
        );
        Some(("MountFailed".to_owned(), abbreviate(&message, 1024)))
    }
}

pub struct Summary<'a> {
    pub driver: &'a FlexDriver,
    pub newest: Option<&'a str>,
    pub stable: Option<&'a str>,
    /// The reason why the spec cannot be applied at all.
    pub blocker: Option<Problem>,
    pub nodes: &'a [NodeProgress<'a>],
}

enum State {
    Done(Problem),
    Working(Problem),
    /// Nothing has failed, and nothing will change by itself.
    Idle(Problem),
    Failed(Problem),
}

impl Summary<'_> {
    pub fn status(&self, now: Timestamp) -> FlexDriverStatus {
        let count = |wanted: &dyn Fn(&NodeProgress) -> bool| {
            self.nodes.iter().filter(|node| wanted(node)).count() as u32
        };
        let runs_newest = |node: &NodeProgress| {
            node.is_reachable
                && node.report.is_some_and(|own| {
                    own.revision.is_some() && own.revision.as_deref() == self.newest
                })
        };
        let (desired_nodes, ready_nodes) = (count(&|_| true), count(&|node| node.is_ready()));
        let capable = |node: &NodeProgress| node.report?.capabilities;
        let capabilities = self
            .nodes
            .iter()
            .filter(|node| runs_newest(node))
            .chain(self.nodes)
            .find_map(capable);
        let failures = self.failures();
        FlexDriverStatus {
            observed_generation: self.driver.metadata.generation,
            revision: self.newest.map(str::to_owned),
            stable_revision: self.stable.map(str::to_owned),
            history: self.history(now),
            capabilities,
            volumes: 0,
            unhealthy_volumes: 0,
            nodes: format!("{ready_nodes}/{desired_nodes}"),
            desired_nodes,
            updated_nodes: count(&runs_newest),
            ready_nodes,
            unreachable_nodes: count(&|node| !node.is_reachable),
            warnings: self.warnings(capabilities.is_some_and(|capabilities| capabilities.attach)),
            conditions: self.conditions(self.state(&failures), now),
            failures: failures
                .into_iter()
                .take(LISTED_FAILURES)
                .map(|(_, failure)| failure)
                .collect(),
        }
    }

    fn history(&self, now: Timestamp) -> Vec<StableRevision> {
        let mut history = Vec::from_iter(
            self.driver
                .status
                .iter()
                .flat_map(|own| own.history.clone()),
        );
        if let Some(stable) = self.stable
            && history.first().is_none_or(|last| last.revision != stable)
        {
            history.retain(|own| own.revision != stable);
            // The API server stores whole seconds.
            let since = Time(Timestamp::from_second(now.as_second()).unwrap_or(now));
            history.insert(
                0,
                StableRevision {
                    revision: stable.to_owned(),
                    since,
                },
            );
            history.truncate(KEPT_REVISIONS);
        }
        history
    }

    /// Returns each failure, together with whether its node has only just joined.
    fn failures(&self) -> Vec<(bool, NodeFailure)> {
        let failure = |node: &NodeProgress| {
            let (reason, message) = node.problem()?;
            Some((
                node.is_joining,
                NodeFailure {
                    node: node.node.to_owned(),
                    reason,
                    message,
                },
            ))
        };
        self.nodes.iter().filter_map(failure).collect()
    }

    fn state(&self, failures: &[(bool, NodeFailure)]) -> State {
        let ready = self.nodes.iter().filter(|node| node.is_ready()).count();
        let counted = || {
            self.nodes
                .iter()
                .filter(|node| node.is_reachable && !(node.is_joining && ready > 0))
        };
        let failed: Vec<&NodeFailure> = failures
            .iter()
            .filter(|(is_joining, _)| !is_joining || ready == 0)
            .map(|(_, failure)| failure)
            .collect();
        let pending: Vec<&str> = counted()
            .filter(|node| node.is_queued || !node.is_ready())
            .map(|node| node.node)
            .collect();
        let held = self
            .nodes
            .iter()
            .filter(|node| node.is_reachable && Some(node.granted) != self.newest)
            .count();
        let lost: Vec<&str> = self
            .nodes
            .iter()
            .filter(|node| node.halts_rollout)
            .map(|node| node.node)
            .collect();
        let names = |is_wanted: fn(&NodeProgress) -> bool| {
            let wanted = self
                .nodes
                .iter()
                .filter(|node| node.is_reachable && is_wanted(node));
            Some(format_names(
                &wanted.map(|node| node.node).collect::<Vec<_>>(),
            ))
            .filter(|names| !names.is_empty())
        };
        if let Some(blocker) = self.blocker.clone() {
            if self.driver.metadata.deletion_timestamp.is_some() || blocker.reason == RESOLVING {
                State::Working(blocker)
            } else {
                State::Failed(blocker)
            }
        } else if let Some(first) = failed.first() {
            let same_reason: Vec<&str> = failed
                .iter()
                .filter(|other| other.reason == first.reason)
                .map(|other| other.node.as_str())
                .collect();
            let more = if failed.len() > same_reason.len() {
                " (status.failures has other causes)"
            } else {
                ""
            };
            State::Failed(Problem::new(
                &first.reason,
                format!("On {}{more}: {}", format_names(&same_reason), first.message),
            ))
        } else if !lost.is_empty() {
            let message = format!(
                "Lost during the update, and holding up the rollout: {}. If the revision is the cause, go back to \
                 the earlier spec. If not, bring the node back, delete it, or taint it node.kubernetes.io/out-of-service",
                format_names(&lost)
            );
            State::Failed(Problem::new("NodeLost", message))
        } else if self.nodes.is_empty() {
            State::Idle(Problem::new(
                "NoNodesSelected",
                "No node that can run the agent matches nodeSelector",
            ))
        } else if let Some(names) =
            names(|node| node.is_pulling_root()).filter(|_| !pending.is_empty())
        {
            let message = format!(
                "Waiting for the root image on {names}: see the flexor-root pods in Flexor's namespace"
            );
            State::Working(Problem::new(PULLING_ROOT, message))
        } else if !pending.is_empty() {
            State::Working(Problem::new(
                "RollingOut",
                format!("Waiting for {}", format_names(&pending)),
            ))
        } else if ready == 0 {
            State::Idle(Problem::new(
                "NoReachableNodes",
                "No selected node is Ready with a Ready agent: check the flexor-agent pods",
            ))
        } else if held > 0 {
            let is_paused = self
                .driver
                .spec
                .rollout
                .as_ref()
                .is_some_and(|rollout| rollout.paused);
            let reason = if is_paused { "RolloutPaused" } else { "Canary" };
            State::Done(Problem::new(
                reason,
                format!(
                    "Ready on {ready} of {} nodes, {held} of them held at an earlier revision",
                    self.nodes.len()
                ),
            ))
        } else {
            let note = match self.stable == self.newest {
                true => "",
                false => ". The revision is not stable yet, so new nodes get the earlier one",
            };
            State::Done(Problem::new(
                "Probed",
                format!("Ready on {ready} of {} nodes{note}", self.nodes.len()),
            ))
        }
    }

    fn conditions(&self, state: State, now: Timestamp) -> Vec<Condition> {
        let (holding, cause): (&[&str], _) = match state {
            State::Done(cause) => (&["Ready"], cause),
            State::Working(cause) => (&["Progressing", "Reconciling"], cause),
            State::Idle(cause) => (&[], cause),
            State::Failed(cause) => (&["Degraded", "Stalled"], cause),
        };
        let earlier = self
            .driver
            .status
            .as_ref()
            .map_or(&[][..], |status| &status.conditions);
        let condition = |kind: &str| {
            let holds = holding.contains(&kind);
            // Ready always has a message. Another condition has one only when it is true, since it
            // would only repeat Ready's.
            let message = if holds || kind == "Ready" {
                cause.message.clone()
            } else {
                String::new()
            };
            Condition::new(
                kind,
                holds,
                Problem {
                    message,
                    ..cause.clone()
                },
                self.driver.metadata.generation,
                now,
            )
            .keep_transition_time(earlier)
        };
        ["Ready", "Progressing", "Degraded", "Reconciling", "Stalled"]
            .map(condition)
            .into()
    }

    fn warnings(&self, attaches: bool) -> Vec<String> {
        let is_native = self.driver.spec.plugin_in_effect() != KubeletPlugin::None;
        let attach = "The driver has the attach capability, so a native flexVolume of it waits, with no event, unless \
                      kube-controller-manager has the driver too. Use it through flex.flexor.dev, which attaches on the nodes";
        let files = "When the kubelet itself calls the driver, Flexor cannot put its files on PATH: have the driver add its \
                     own folder to PATH, or use it through flex.flexor.dev";
        let has_files = !self.driver.spec.files.is_empty()
            && self.driver.spec.plugin_in_effect() == KubeletPlugin::Direct
            && self.driver.spec.root.is_none();
        [(attaches && is_native, attach), (has_files, files)]
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, text)| text.to_owned())
            .collect()
    }
}

pub fn format_names(names: &[&str]) -> String {
    match names.len().saturating_sub(NAMED_NODES) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names[..NAMED_NODES].join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each word of `nodes` describes one node: its state, followed by any of `?` (unreachable),
    /// `!` (lost during its update), `+` (joining) and `q` (queued).
    fn ready_reason(nodes: &str) -> (String, String) {
        let spec = serde_json::from_value(json!({"driver": "a/b", "source": {}})).unwrap();
        let report = |ready, reason: &str| DriverReport {
            observed_revision: "new".into(),
            ready,
            reason: Some(reason.into()),
            message: Some(String::new()),
            ..Default::default()
        };
        let (good, bad) = (report(true, ""), report(false, "InitFailed"));
        let progress = |word| NodeProgress {
            node: word,
            is_reachable: !word.contains('?'),
            is_joining: word.contains('+'),
            granted: "new",
            is_queued: word.contains('q'),
            halts_rollout: word.contains('!'),
            mount_failures: None,
            report: [("ok", &good), ("bad", &bad)]
                .into_iter()
                .find(|(name, _)| word.starts_with(name))
                .map(|(_, report)| report),
        };
        let nodes: Vec<NodeProgress> = nodes.split_whitespace().map(progress).collect();
        let summary = Summary {
            driver: &FlexDriver::new("b", spec),
            newest: Some("new"),
            stable: None,
            blocker: None,
            nodes: &nodes,
        };
        let ready = summary.status(Timestamp::UNIX_EPOCH).conditions.remove(0);
        (ready.status, ready.reason)
    }

    #[test]
    fn ready_needs_every_reachable_node_that_is_not_new() {
        for (nodes, status, reason) in [
            ("ok ok", "True", "Probed"),
            ("ok bad? silent?", "True", "Probed"),
            ("ok bad+ silent+", "True", "Probed"),
            ("ok bad", "False", "InitFailed"),
            ("bad+", "False", "InitFailed"),
            ("ok silent", "False", "RollingOut"),
            ("silent+", "False", "RollingOut"),
            ("ok okq", "False", "RollingOut"),
            ("okq ok?!", "False", "NodeLost"),
            ("ok?", "False", "NoReachableNodes"),
            ("", "False", "NoNodesSelected"),
        ] {
            assert_eq!(
                ready_reason(nodes),
                (status.into(), reason.into()),
                "{nodes}"
            );
        }
    }
}
