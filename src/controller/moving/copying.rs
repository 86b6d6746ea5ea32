//! This file plans the long stage of a move. It keeps the copier running, lets the PersistentVolume name the new node when an
//! eviction is near, and decides when to hand over.

use std::time::Duration;

use flexor_api::{
    Action, EVICTING, FINISH_ANNOTATION, FlexTask, FlexTaskSpec, MovePhase, NO_SUCCESSOR, Problem,
    Transfer,
};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use super::{
    MOVING, is_growing,
    record::{Move, Stage},
    stages::Moving,
    step::Step,
    subject,
};
use crate::controller::{
    cache::{Snapshot, Term},
    objects::reference,
    tasks::{Subject, task_name},
};

/// How long a pod has to leave the old node, and its successor to reach the new one. Meanwhile a reboot of the old node would
/// keep its pod from starting.
const POD_WAIT: Duration = Duration::from_secs(120);
const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

pub fn transfer_of(record: &ConfigMap, snapshot: &Snapshot) -> Option<Transfer> {
    let task = snapshot
        .tasks
        .get(&task_name(Action::Send, Subject::Move(record)))?;
    task.status.as_ref()?.transfer
}

impl<'a> Moving<'a, '_> {
    pub fn copy(&mut self) -> (MovePhase, String) {
        let (own, snapshot) = (self.own, self.planner.snapshot);
        let (from, to) = (&*own.from, &*own.to);
        let sides = (!own.is_copied).then(|| {
            [
                self.side(from, Action::Send),
                self.side(to, Action::Receive),
            ]
        });
        let [send, receive] = sides.unwrap_or_default();
        // The agent must not finish on an old permission, so that goes before the affinity does.
        let may_finish = send.is_some_and(|own| own.annotations().contains_key(FINISH_ANNOTATION));
        let is_placed = (own.is_switched || !may_finish)
            && self.is_placed_on(if own.is_switched { to } else { from });
        let has_pod = own.is_switched && own.needs_pod && self.has_pod_on_new_node();
        if let Some(task) =
            send.filter(|_| may_finish != (own.is_switched && (is_placed || may_finish)))
        {
            self.planner.steps.push(Step::LetFinish(task, !may_finish));
        }
        let report = send.and_then(|own| own.status.as_ref()?.moving.as_deref());
        let is_whole = receive
            .and_then(FlexTask::result)
            .is_some_and(|own| own.error.is_none());
        if self.is_unwanted() || self.is_lost(to) {
            // The move goes back.
        } else if is_whole {
            self.save(Move {
                is_copied: true,
                is_switched: true,
                ..own.clone()
            });
        } else if own.is_copied {
            self.hand_over(is_placed, has_pod);
        } else if !self.is_lost(from)
            && !self.has_failed([receive, send])
            && let Some(report) = report
        {
            self.follow_pod(report.is_in_use);
        }
        let evict = "Evict its pod with kubectl flexor move, or drain the node";
        match report {
            _ if own.is_copied => (
                MovePhase::Switched,
                format!("The copy is whole, and waits for the claim's pods to be placed on {to}"),
            ),
            _ if own.is_switched && is_placed => (
                MovePhase::Switched,
                format!("The last changes follow when no pod on {from} has the volume"),
            ),
            Some(_) => (
                MovePhase::WaitingForEviction,
                format!("The copy on {to} has caught up, and waits. {evict}"),
            ),
            None => {
                let progress = send.and_then(|own| own.status.as_ref()?.progress.as_ref());
                if let Some(progress) = progress.filter(|_| snapshot.is_reachable(from)) {
                    self.planner.report_progress(
                        &own.id,
                        subject(&own.volume),
                        Problem::new(MOVING, format!("Copying: {progress}")),
                    );
                }
                (
                    MovePhase::Copying,
                    format!("The volume is being copied from {from} to {to}"),
                )
            }
        }
    }

    fn side(&mut self, node: &str, action: Action) -> Option<&'a FlexTask> {
        let (about, snapshot) = (Subject::Move(self.record), self.planner.snapshot);
        if let Some(task) = self.planner.board.follow(action, about) {
            return Some(task);
        }
        let mut task = self.own.task(node, action)?;
        let copy = task.copy.as_mut()?;
        copy.peer = task_name(
            if action == Action::Send {
                Action::Receive
            } else {
                Action::Send
            },
            about,
        );
        copy.address = snapshot
            .nodes
            .get(&self.own.to)?
            .address()
            .unwrap_or_default()
            .to_owned();
        self.planner.board.start(about, task);
        None
    }

    /// The controller may not read tenants' pods, so it asks the agent.
    fn has_pod_on_new_node(&mut self) -> bool {
        let task = reference(&self.own.volume)
            .map(|own| FlexTaskSpec::new(&self.own.to, Action::ReportUse, own));
        let status = task
            .ok()
            .and_then(|own| self.planner.board.ensure(Subject::Move(self.record), own));
        status.is_some_and(|own| own.claim_use.is_some())
    }

    /// An agent tries again by itself after a lost connection, and gets some time for that.
    fn has_failed(&mut self, tasks: [Option<&FlexTask>; 2]) -> bool {
        let errors = tasks
            .into_iter()
            .flatten()
            .filter_map(|task| Some((task, task.status.as_ref()?.error.as_ref()?)));
        let Some((task, error)) = errors.min_by_key(|(task, _)| task.result().is_none()) else {
            return false;
        };
        let (cause, patience) = (format!("on {}, {error}", task.spec.node), self.patience());
        if task.result().is_some()
            || self.planner.snapshot.is_reachable(&self.own.from)
                && self.has_lasted("error", patience)
        {
            self.go_back(Some(cause));
            return true;
        }
        self.trouble
            .get_or_insert(format!("The copy is tried again, since {cause}"));
        false
    }

    /// The copy has caught up.
    fn follow_pod(&mut self, is_in_use: bool) {
        let (own, snapshot) = (self.own, self.planner.snapshot);
        let Some(volume) = self.volume else { return };
        let eviction = volume.annotations().get(EVICTING).filter(|now| {
            // One that was announced for an earlier move does not count.
            own.eviction
                .as_ref()
                .or(own.volume.annotations().get(EVICTING))
                != Some(now)
        });
        let is_cordoned = snapshot
            .nodes
            .get(&own.from)
            .is_some_and(|node| node.spec.unschedulable || node.has_taint(CORDON_TAINT));
        let mut next = Move {
            was_in_use: own.was_in_use || is_in_use,
            ..own.clone()
        };
        if let Some(eviction) = eviction {
            (next.eviction, next.needs_pod) =
                (Some(eviction.clone()), !eviction.ends_with(NO_SUCCESSOR));
        }
        if own.is_switched {
            if is_in_use && self.has_lasted(&format!("pod {:?}", own.eviction), POD_WAIT) {
                (next.is_switched, next.has_waited) = (false, true);
            }
        } else if snapshot.attempts.any_has(Term::Source(volume.name()))
            || is_growing(volume, snapshot)
        {
            return self.trouble =
                Some("A clone, a snapshot or a growth of the volume has to end first".to_owned());
        } else if eviction.is_some() {
            next.is_switched = true;
        } else if !is_in_use || is_cordoned && !own.has_waited {
            // Without a cordon, a workload that has let go of the volume was stopped on purpose.
            (next.is_switched, next.needs_pod) = (true, is_cordoned && next.was_in_use);
        }
        if next != *own {
            self.save(next);
        }
    }

    /// The volumes of one pod go together, or not at all.
    fn hand_over(&mut self, is_placed: bool, has_pod: bool) {
        let (own, snapshot) = (self.own, self.planner.snapshot);
        let records =
            (own.eviction.iter()).flat_map(|group| snapshot.config_maps.with(Term::Owner(group)));
        let others = Vec::from_iter(
            records
                .filter_map(Move::read)
                .filter(|other| other.id != own.id),
        );
        if let Some(other) = others.iter().find(|other| {
            matches!(
                other.stage,
                Stage::Staying | Stage::Stayed | Stage::Returned
            )
        }) {
            self.go_back(Some(format!(
                "the volume {} of the same pod has gone back",
                other.volume.name()
            )));
        } else if others
            .iter()
            .any(|other| other.stage == Stage::Copying && !other.is_copied)
        {
            self.trouble = Some("Another volume of the same pod is still being copied".to_owned());
        } else if is_placed && snapshot.is_reachable(&own.to) && (has_pod || !own.needs_pod) {
            self.save(own.at(Stage::Leaving));
        } else if self.has_lasted("successor", POD_WAIT) {
            let to = &own.to;
            self.go_back(Some(format!(
                "no pod of the claim has come to {to} in two minutes: see why it cannot run there. If its workload has ended, ask for \
                 the move again"
            )));
        }
    }
}
