//! This file takes an active move from each stage to the next.

use std::time::Duration;

use flexor_api::{
    Action, CustodyState, FlexTask, HOSTNAME_LABEL, MovePhase, MoveReport, MoveState, MoveStep,
    Problem, Replacement, move_target,
};
use k8s_openapi::{
    api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp,
};
use kube::ResourceExt;

use super::{
    FAILED, is_bound,
    record::{Move, Stage},
    step::{Planner, Step},
    subject,
};
use crate::controller::{
    cache::Term,
    objects::Volume,
    tasks::{Subject, is_gone, remedy_for},
};

/// How long a node may be away, or a copy may fail, before the move goes back. The second holds while a pod may be waiting.
const PATIENCE: [Duration; 2] = [Duration::from_secs(300), Duration::from_secs(60)];
/// A volume and its replacement's record come by separate watches.
const WATCH_DELAY: Duration = Duration::from_secs(10);

pub struct Moving<'a, 'b> {
    pub planner: &'b mut Planner<'a>,
    pub record: &'a ConfigMap,
    pub own: &'b Move,
    /// It is absent while it is replaced.
    pub volume: Option<&'a Volume>,
    replacement: Option<&'a ConfigMap>,
    /// What holds the move up, if that is not the usual thing.
    pub trouble: Option<String>,
}

/// Returns what to show to people.
pub fn plan<'a>(
    planner: &mut Planner<'a>,
    record: &'a ConfigMap,
    own: &Move,
    volume: Option<&'a Volume>,
    replacement: Option<&'a ConfigMap>,
) -> Option<MoveState> {
    let mut moving = Moving {
        planner,
        record,
        own,
        volume,
        replacement,
        trouble: None,
    };
    let (from, to) = (&own.from, &own.to);
    let (phase, message) = match own.stage {
        Stage::Copying => moving.copy(),
        Stage::Inspecting | Stage::Clearing | Stage::Preparing | Stage::Comparing => {
            moving.prepare();
            (
                MovePhase::Copying,
                format!("The volume is being made on {to}"),
            )
        }
        Stage::Leaving | Stage::Opening | Stage::Opened | Stage::Moved => {
            moving.settle();
            (
                MovePhase::HandingOver,
                format!("{from} hands the volume over to {to}"),
            )
        }
        Stage::Staying | Stage::Stayed | Stage::Returned => {
            moving.settle();
            (MovePhase::GoingBack, format!("The volume stays on {from}"))
        }
    };
    let message = Problem::new(
        "",
        moving
            .trouble
            .map_or(message.clone(), |trouble| format!("{message}. {trouble}")),
    )
    .message;
    Some(MoveState {
        phase,
        from: from.clone(),
        to: to.clone(),
        message,
    })
}

impl<'a> Moving<'a, '_> {
    pub fn save(&mut self, next: Move) {
        self.planner
            .steps
            .push(Step::Save(self.record, next.into()));
    }

    pub fn go_back(&mut self, failure: Option<String>) {
        self.save(Move {
            failure,
            ..self.own.at(Stage::Staying)
        });
    }

    /// Whether this has been asked in each plan for that long.
    pub fn has_lasted(&mut self, what: &str, time: Duration) -> bool {
        self.planner
            .has_waited(&format!("{}/{what}", self.own.id), time)
    }

    pub fn patience(&self) -> Duration {
        PATIENCE[usize::from(self.own.is_switched)]
    }

    fn has_no_volume(&mut self) -> bool {
        self.volume.is_none()
            && self.replacement.is_none()
            && self.has_lasted("missing", WATCH_DELAY)
    }

    /// Sends the move back, if it is cancelled or its claim is deleted. A volume that has grown begins again.
    pub fn is_unwanted(&mut self) -> bool {
        let (own, snapshot) = (self.own, self.planner.snapshot);
        let is_unwanted = self.has_no_volume()
            || self.volume.is_some_and(|now| {
                move_target(&now.metadata) != Some(&own.to)
                    || !is_bound(now, snapshot)
                    || (now.bytes(), now.claim_uid())
                        != (own.volume.bytes(), own.volume.claim_uid())
            });
        is_unwanted.then(|| self.go_back(None)).is_some()
    }

    /// Sends the move back, if the node is lost. Only the new one counts as lost after a time, since nothing is gained by
    /// going back to a node that is away.
    pub fn is_lost(&mut self, node: &str) -> bool {
        let (snapshot, patience) = (self.planner.snapshot, self.patience());
        let is_lost = is_gone(node, snapshot)
            || self.is_away(node) && node == self.own.to && self.has_lasted("away", patience);
        is_lost
            .then(|| self.go_back(Some(format!("{node} is lost"))))
            .is_some()
    }

    fn is_away(&mut self, node: &str) -> bool {
        let snapshot = self.planner.snapshot;
        let message = || {
            format!(
                "{node} is not Ready, or has no Ready agent. {}",
                remedy_for(node, snapshot)
            )
        };
        (!snapshot.is_reachable(node))
            .then(|| self.trouble = Some(message()))
            .is_some()
    }

    /// Has a node do a step. Returns its task once that has ended.
    fn ask(&mut self, node: &str, step: MoveStep) -> Option<&'a FlexTask> {
        let (mut task, about) = (
            self.own.task(node, Action::Move)?,
            Subject::Move(self.record),
        );
        let moving = task.moving.as_mut()?;
        moving.step = Some(step);
        // This also makes the second inspection another task than the first.
        moving.fingerprints.clone_from(&self.own.fingerprints);
        self.is_away(node);
        if !self.planner.may_try(&self.own.id) {
            return None;
        }
        self.planner.board.ensure(about, task)?;
        self.planner
            .board
            .find(Action::Move, about)
            .filter(|own| own.result().is_some())
    }

    /// A cancellation waits for these stages, since only their end allows a `delete` of what they have made.
    fn prepare(&mut self) {
        let own = self.own;
        let (node, step) = match own.stage {
            Stage::Inspecting | Stage::Clearing if self.is_unwanted() => return,
            Stage::Clearing => return self.clear(),
            Stage::Preparing => (&own.to, MoveStep::Prepare),
            _ => (&own.from, MoveStep::Inspect),
        };
        let Some(result) = self.ask(node, step).and_then(FlexTask::result) else {
            self.is_lost(node);
            return;
        };
        if let Some(error) = &result.error {
            return self.go_back(Some(format!("on {node}, {error}")));
        }
        let MoveReport {
            custody,
            fingerprints,
            is_in_use,
        } = result.moving.as_deref().cloned().unwrap_or_default();
        let was_in_use = own.was_in_use || is_in_use;
        self.save(match (own.stage, custody) {
            (Stage::Preparing, _) => Move {
                outputs: result.outputs.clone(),
                ..own.at(Stage::Comparing)
            },
            // The API has been restored to a time before an earlier move. The new node may have the volume already.
            (_, Some(found)) if !found.is_the_volume() && found.state != CustodyState::Sealed => {
                Move {
                    id: found.id,
                    ..own.at(Stage::Opening)
                }
            }
            (Stage::Inspecting, _) => Move {
                fingerprints,
                was_in_use,
                ..own.at(Stage::Clearing)
            },
            _ => Move {
                was_in_use,
                is_doubtful: false,
                is_made: true,
                ..own.at(Stage::Copying)
            },
        });
    }

    fn clear(&mut self) {
        let own = self.own;
        let mut others = self
            .planner
            .snapshot
            .config_maps
            .with(Term::Volume(own.volume.name()))
            .filter_map(Move::read);
        if !others.any(|other| other.stage == Stage::Moved && other.from == own.to) {
            self.save(Move {
                is_doubtful: true,
                ..own.at(Stage::Preparing)
            });
        } else if !self.is_lost(&own.from) && !self.is_lost(&own.to) {
            self.trouble
                .get_or_insert("The copy from an earlier move is deleted first".to_owned());
        }
    }

    /// These steps only write a node's record, so they are repeated until they succeed.
    fn settle(&mut self) {
        let (own, snapshot) = (self.own, self.planner.snapshot);
        let (node, step) = match own.stage {
            Stage::Leaving => (&own.from, MoveStep::Leave),
            Stage::Staying => (&own.from, MoveStep::Stay),
            Stage::Opening => (&own.to, MoveStep::Open),
            _ => return self.end(),
        };
        let Some(task) = self.ask(node, step) else {
            match own.stage {
                Stage::Leaving if is_gone(node, snapshot) => self.save(own.at(Stage::Opening)),
                // What the new node has may be all that is left of the volume.
                Stage::Staying if is_gone(node, snapshot) => self.save(Move {
                    is_made: false,
                    is_doubtful: own.is_doubtful || own.is_made,
                    ..own.at(Stage::Stayed)
                }),
                Stage::Opening if is_gone(node, snapshot) => self.save(Move {
                    failure: Some(format!("{node} is lost after the handover. No pod may use the old copy: ask for the move again if {node} returns")),
                    is_made: false,
                    is_doubtful: false,
                    ..own.at(Stage::Stayed)
                }),
                _ => {}
            }
            return;
        };
        let result = task.result().cloned().unwrap_or_default();
        if let Some(error) = result.error {
            let problem = Problem::new(
                FAILED,
                format!("The step is tried again. On {node}, {error}"),
            );
            return self
                .planner
                .report_failure(&own.id, task, subject(&own.volume), problem);
        }
        let custody = result.moving.and_then(|own| own.custody);
        let has_left = custody
            .as_ref()
            .is_some_and(|found| found.id == own.id && found.is_elsewhere());
        self.save(match own.stage {
            Stage::Opening if custody.as_ref().is_some_and(|own| own.is_the_volume()) => Move {
                outputs: result.outputs,
                ..own.at(Stage::Opened)
            },
            Stage::Opening => {
                let hint = custody
                    .filter(|own| own.is_elsewhere())
                    .map_or(String::new(), |own| {
                        format!(
                            ": it has gone to {}, so ask for a move there",
                            own.other_node
                        )
                    });
                let failure = Some(format!(
                    "neither {} nor {node} has the volume{hint}",
                    own.from
                ));
                Move {
                    failure,
                    is_made: false,
                    is_doubtful: false,
                    ..own.at(Stage::Stayed)
                }
            }
            _ if has_left => Move {
                failure: None,
                ..own.at(Stage::Opening)
            },
            Stage::Leaving => Move {
                failure: Some(format!("a pod has come to {node} at the last moment")),
                ..own.at(Stage::Stayed)
            },
            _ => own.at(Stage::Stayed),
        });
    }

    /// Returns whether the PersistentVolume names this node, and its claim is Bound again. If not, it sees to that.
    pub fn is_placed_on(&mut self, node: &str) -> bool {
        let snapshot = self.planner.snapshot;
        if let Some((record, cause)) = self
            .replacement
            .and_then(|own| Some((own, Replacement::read(own)?.failure?)))
        {
            let (now, key) = (self.planner.now, format!("{}/switch", self.own.id));
            let retry = self.planner.retry(&key);
            // The first failure is usually an edit that came at the same moment.
            if retry.record_failure(&record.uid().unwrap_or_default(), "", now)
                && retry.failures > 1
            {
                let problem = Problem::new(
                    FAILED,
                    format!("The PersistentVolume is not replaced yet, since {cause}"),
                );
                self.planner
                    .send_warning(subject(&self.own.volume), problem);
            }
            self.planner.steps.push(Step::Remove(record));
        }
        let may_try = self.planner.may_try(&format!("{}/switch", self.own.id));
        let Some(volume) = self.volume else {
            return false;
        };
        let like = self.own.volume_on(node);
        if volume.home_node() == Some(node) && volume.spec.csi == like.spec.csi {
            let claim = volume.claim().and_then(|key| snapshot.claims.get(&key));
            return claim.and_then(|own| own.status.as_ref()?.phase.as_deref()) != Some("Lost");
        }
        let labelled = snapshot
            .nodes
            .get(node)
            .and_then(|own| own.labels().get(HOSTNAME_LABEL));
        // The old node may have been deleted meanwhile.
        let hostname = self
            .own
            .volume
            .hostname()
            .filter(|_| node == self.own.from)
            .or(labelled.map(String::as_str));
        match hostname {
            Some(hostname) if may_try => {
                let (node, hostname) = (node.to_owned(), hostname.to_owned());
                self.planner.steps.push(Step::Switch {
                    volume,
                    like: like.into(),
                    node,
                    hostname,
                })
            }
            Some(_) => {}
            None => self.trouble = Some(format!("{node} needs the label {HOSTNAME_LABEL}")),
        }
        false
    }

    fn end(&mut self) {
        let (own, has_moved) = (self.own, self.own.stage == Stage::Opened);
        let (from, to) = (&own.from, &own.to);
        let next = Move {
            ended: Some(Time(Timestamp::now())),
            ..own.at(if has_moved {
                Stage::Moved
            } else {
                Stage::Returned
            })
        };
        let is_placed = self.is_placed_on(if has_moved { to } else { from });
        let Some(volume) = self.volume.filter(|_| is_placed) else {
            if self.has_no_volume() {
                self.save(next);
            }
            return;
        };
        let left = match own.is_doubtful {
            true => format!(
                ". Flexor runs no delete on {to}. What is there may be the volume itself or its only copy, so look before you remove it"
            ),
            false => String::new(),
        };
        let (phase, event) = match &own.failure {
            _ if has_moved => (
                MovePhase::Deleting,
                Problem::new("Moved", format!("The volume has moved from {from} to {to}")),
            ),
            Some(cause) => (
                MovePhase::Failed,
                Problem::new(
                    FAILED,
                    format!("The volume stays on {from}, since {cause}{left}"),
                ),
            ),
            None => (
                MovePhase::GoingBack,
                Problem::new("MoveCancelled", format!("The volume stays on {from}{left}")),
            ),
        };
        let target = move_target(&volume.metadata);
        // A request that still stands is for the next move.
        if target.is_some_and(|target| target != to || phase == MovePhase::GoingBack) {
            return self.save(next);
        }
        let state = Some(MoveState {
            phase,
            from: from.clone(),
            to: to.clone(),
            message: event.message.clone(),
        });
        self.planner.steps.push(Step::End {
            volume,
            state,
            event: Some(event),
            record: Some((self.record, next.into())),
        });
    }
}
