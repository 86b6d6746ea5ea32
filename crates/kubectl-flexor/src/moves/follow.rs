//! Takes one group of volumes through its move: it asks for it, announces the eviction, and evicts.

use std::{
    collections::BTreeMap,
    io::IsTerminal,
    time::{Duration, Instant, SystemTime},
};

use flexor_api::{
    EVICTING, HOME_NODE_ANNOTATION, MOVE_STATE, MOVE_TO, MovePhase, MoveState, NO_SUCCESSOR,
    move_target, sha256_hex,
};
use k8s_openapi::api::core::v1::{PersistentVolume, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};

use super::{
    plan::{Group, Refusal},
    show_transfer, transfers,
};
use crate::{
    cluster::Cluster,
    error::Error,
    output::{Printer, printable},
    pods,
    storage::{claim_key, is_released},
};

/// The pod stops only after the eviction, so a slow look costs it nothing.
const PAUSE: Duration = Duration::from_millis(250);
const BUDGET_PAUSE: Duration = Duration::from_secs(2);
const PROGRESS_PERIOD: Duration = Duration::from_secs(3);
/// After this time, an announcement that has led to no switch is made again.
const ANNOUNCEMENT_AGE: Duration = Duration::from_secs(30);
/// A workload that names its node would have its pod evicted for ever.
const MAX_ROUNDS: u32 = 3;
/// A volume is missing for a moment while it is replaced.
const LONGEST_ABSENCE: Duration = Duration::from_secs(120);

enum Standing {
    Under(MovePhase),
    Arrived,
    Ended(Refusal),
}

fn standing(volume: &PersistentVolume, to: &str) -> Standing {
    let state = MoveState::of(&volume.metadata);
    let phase = state
        .as_ref()
        .filter(|own| own.to == to)
        .map(|own| own.phase);
    match (move_target(&volume.metadata), state) {
        (Some(target), _) if target == to => Standing::Under(
            phase
                .filter(|own| own.is_before_end())
                .unwrap_or(MovePhase::Pending),
        ),
        (None, _) if phase == Some(MovePhase::Deleting) => Standing::Under(MovePhase::Deleting),
        // A move that is cancelled after its handover still ends on the new node.
        (None, Some(own)) if own.phase.is_before_end() => Standing::Under(MovePhase::GoingBack),
        (None, _)
            if volume
                .annotations()
                .get(HOME_NODE_ANNOTATION)
                .is_some_and(|own| own == to) =>
        {
            Standing::Arrived
        }
        (None, Some(own)) if own.phase == MovePhase::Failed => {
            Standing::Ended(Refusal::Failed(own.message))
        }
        _ => Standing::Ended(Refusal::Cancelled),
    }
}

pub struct Follower<'a> {
    cluster: &'a Cluster,
    evictions: Api<Pod>,
    printer: &'a Printer,
    group: &'a Group,
    to: &'a str,
    force: bool,
    announcement: Option<(String, Instant)>,
    rounds: u32,
    /// The last line about each object.
    said: BTreeMap<String, String>,
    first_seen: BTreeMap<String, Instant>,
    last_progress: Instant,
}

impl<'a> Follower<'a> {
    pub fn new(
        cluster: &'a Cluster,
        evictions: &Client,
        printer: &'a Printer,
        group: &'a Group,
        to: &'a str,
        force: bool,
    ) -> Self {
        let evictions = Api::namespaced(evictions.clone(), &group.namespace);
        Self {
            cluster,
            evictions,
            printer,
            group,
            to,
            force,
            announcement: None,
            rounds: 0,
            said: BTreeMap::new(),
            first_seen: BTreeMap::new(),
            last_progress: Instant::now(),
        }
    }

    pub async fn run(mut self) -> Result<(), Error> {
        self.request().await?;
        let outcome = self.follow().await;
        if let Err(Error::Move(_)) = outcome {
            self.go_back().await?;
        }
        outcome
    }

    async fn volumes(&self) -> Result<Vec<PersistentVolume>, Error> {
        let (began, mut all) = (Instant::now(), vec![]);
        while let Some((volume, _)) = self.group.volumes.get(all.len()) {
            match self
                .cluster
                .find::<PersistentVolume>(None, &volume.name_any())
                .await?
            {
                Some(found)
                    if found.metadata.deletion_timestamp.is_none() || is_released(&found) =>
                {
                    all.push(found)
                }
                _ if began.elapsed() < LONGEST_ABSENCE => tokio::time::sleep(PAUSE).await,
                _ => {
                    return Err(Refusal::Failed(format!(
                        "the PersistentVolume {} has been deleted",
                        volume.name_any()
                    ))
                    .into());
                }
            }
        }
        Ok(all)
    }

    /// The write is lost if the volume has changed, so the caller looks again.
    async fn annotate(&self, volume: &PersistentVolume, annotations: Value) -> Result<bool, Error> {
        let patch = Patch::Merge(
            json!({"metadata": {"resourceVersion": volume.resource_version(), "annotations": annotations}}),
        );
        let api = Api::<PersistentVolume>::all(self.cluster.client.clone());
        match self
            .cluster
            .call(api.patch(&volume.name_any(), &PatchParams::default(), &patch))
            .await
        {
            Err(Error::Refused(status)) if matches!(status.code, 404 | 409) => Ok(false),
            other => other.map(|_| true),
        }
    }

    async fn request(&self) -> Result<(), Error> {
        let mut asked = vec![false; self.group.volumes.len()];
        while asked.contains(&false) {
            for (volume, is_asked) in self
                .volumes()
                .await?
                .iter()
                .zip(&mut asked)
                .filter(|(_, own)| !**own)
            {
                *is_asked = match standing(volume, self.to) {
                    Standing::Arrived => true,
                    Standing::Under(phase) if phase != MovePhase::GoingBack => true,
                    _ => {
                        let mut marks = json!({MOVE_TO: self.to, EVICTING: null});
                        if MoveState::of(&volume.metadata)
                            .is_some_and(|own| own.phase == MovePhase::Failed)
                        {
                            marks[MOVE_STATE] = Value::Null;
                        }
                        self.annotate(volume, marks).await?
                    }
                };
            }
        }
        Ok(())
    }

    async fn follow(&mut self) -> Result<(), Error> {
        loop {
            let (volumes, mut phases) = (self.volumes().await?, vec![]);
            for volume in &volumes {
                match standing(volume, self.to) {
                    Standing::Under(phase) => phases.push(phase),
                    Standing::Arrived => {}
                    Standing::Ended(refusal) => return Err(refusal.into()),
                }
            }
            if phases.is_empty() {
                return Ok(());
            }
            self.show(&volumes).await?;
            let has = |phase| phases.contains(&phase);
            let is_caught_up = ![MovePhase::Pending, MovePhase::Copying, MovePhase::GoingBack]
                .into_iter()
                .any(has);
            if is_caught_up && (has(MovePhase::WaitingForEviction) || has(MovePhase::Switched)) {
                self.restart_pods(&volumes, !has(MovePhase::WaitingForEviction))
                    .await?;
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// The pods that have one of the claims on a node, and are not ending.
    async fn pods(&self) -> Result<Vec<Pod>, Error> {
        let mut all = self
            .cluster
            .list::<Pod>(Some(&self.group.namespace))
            .await?;
        all.retain(|pod| {
            pods::node_of(pod).is_some()
                && !pods::has_ended(pod)
                && pod.metadata.deletion_timestamp.is_none()
                && self.group.claims().any(|own| pods::has_claim(pod, own))
        });
        Ok(all)
    }

    /// The volumes are switched only when the budget would let every pod go, and the pods are evicted only after that.
    async fn restart_pods(
        &mut self,
        volumes: &[PersistentVolume],
        is_switched: bool,
    ) -> Result<(), Error> {
        let mut old = self.pods().await?;
        old.retain(|pod| pods::node_of(pod) != Some(self.to));
        let Some(first) = old.first() else {
            return Ok(());
        };
        if let Some(pod) = old.iter().find(|own| !self.force && !pods::is_managed(own)) {
            return Err(Refusal::Unmanaged(pod.name_any()).into());
        }
        let moving = Vec::from_iter(
            volumes
                .iter()
                .filter(|own| move_target(&own.metadata).is_some()),
        );
        let announced = self
            .announcement
            .as_ref()
            .filter(|(_, time)| is_switched || time.elapsed() < ANNOUNCEMENT_AGE);
        let Some((mark, _)) = announced else {
            if self.evict_all(&old, true).await? {
                let ending = if old.iter().any(pods::is_managed) {
                    ""
                } else {
                    NO_SUCCESSOR
                };
                let hash = sha256_hex(format!("{:?} {:?}", first.uid(), SystemTime::now()));
                self.announcement = Some((format!("{}{ending}", &hash[..16]), Instant::now()));
            }
            return Ok(());
        };
        let unmarked = Vec::from_iter(
            moving
                .iter()
                .filter(|own| own.annotations().get(EVICTING) != Some(mark)),
        );
        for volume in &unmarked {
            self.annotate(volume, json!({EVICTING: mark})).await?;
        }
        if is_switched && unmarked.is_empty() {
            if self.rounds == MAX_ROUNDS {
                return Err(Refusal::ComesBack(first.name_any()).into());
            }
            self.rounds += u32::from(self.evict_all(&old, false).await?);
        }
        Ok(())
    }

    /// Returns false if a disruption budget does not allow it now.
    async fn evict_all(&mut self, all: &[Pod], dry_run: bool) -> Result<bool, Error> {
        for pod in all {
            let (name, parameters) = (
                pod.name_any(),
                PostParams {
                    dry_run,
                    ..PostParams::default()
                },
            );
            let eviction = json!({
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": {"name": name},
                "deleteOptions": {"preconditions": {"uid": pod.uid()}},
            });
            let object = format!("pod/{name} in {}", self.group.namespace);
            match self
                .cluster
                .call(self.evictions.create_subresource::<_, Value>(
                    "eviction",
                    &name,
                    &parameters,
                    &eviction,
                ))
                .await
            {
                Ok(_) if dry_run => {}
                Ok(_) => self.printer.progress(&format!("{object} evicted"))?,
                Err(Error::Refused(status)) if matches!(status.code, 404 | 409) => {}
                Err(Error::Refused(status)) if status.code == 429 => {
                    self.say(object, format!("{} This is tried again", status.message))?;
                    tokio::time::sleep(BUDGET_PAUSE).await;
                    return Ok(false);
                }
                Err(Error::Refused(status)) => {
                    return Err(Refusal::NotEvicted(name, status.message).into());
                }
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    /// Cancels the group's other moves. A pod that has reached the new node could never start there, so it is evicted again.
    async fn go_back(&mut self) -> Result<(), Error> {
        loop {
            let (volumes, mut is_settled) = (self.volumes().await?, true);
            for volume in &volumes {
                if move_target(&volume.metadata) == Some(self.to) {
                    self.annotate(volume, json!({MOVE_TO: null, EVICTING: null}))
                        .await?;
                }
                is_settled &= !matches!(standing(volume, self.to), Standing::Under(_));
            }
            if is_settled {
                let stays = volumes.iter().filter(|own| {
                    own.annotations()
                        .get(HOME_NODE_ANNOTATION)
                        .is_some_and(|own| own != self.to)
                });
                let claims = Vec::from_iter(stays.filter_map(|own| Some(claim_key(own)?.1)));
                let mut stuck = self.pods().await?;
                stuck.retain(|pod| {
                    pods::node_of(pod) == Some(self.to)
                        && pods::is_managed(pod)
                        && claims.iter().any(|own| pods::has_claim(pod, own))
                });
                if self.evict_all(&stuck, false).await? {
                    return Ok(());
                }
            }
            self.show(&volumes).await?;
            tokio::time::sleep(PAUSE).await;
        }
    }

    fn say(&mut self, object: String, text: String) -> Result<(), Error> {
        let line = format!("{object}: {text}");
        match self.said.insert(object, text.clone()) == Some(text) {
            true => Ok(()),
            false => self.printer.progress(&line),
        }
    }

    async fn show(&mut self, volumes: &[PersistentVolume]) -> Result<(), Error> {
        let is_due =
            std::io::stderr().is_terminal() && self.last_progress.elapsed() > PROGRESS_PERIOD;
        let mut progress = BTreeMap::new();
        if is_due {
            (progress, self.last_progress) = (transfers(self.cluster).await?, Instant::now());
        }
        for (volume, claim) in volumes.iter().zip(self.group.claims()) {
            let Some(state) = MoveState::of(&volume.metadata).filter(|own| own.to == self.to)
            else {
                continue;
            };
            let object = format!("persistentvolumeclaim/{claim} in {}", self.group.namespace);
            if let Some(own) = progress
                .remove(&volume.name_any())
                .filter(|_| state.phase == MovePhase::Copying)
            {
                eprintln!(
                    "{}",
                    printable(&format!("{object}: {}", show_transfer(own)))
                );
            }
            // A phase that passes quickly is not worth a line.
            let first_seen = self
                .first_seen
                .entry(format!("{claim} {}", state.message))
                .or_insert_with(Instant::now);
            if first_seen.elapsed() > PROGRESS_PERIOD {
                self.say(object, state.message)?;
            }
        }
        Ok(())
    }
}
