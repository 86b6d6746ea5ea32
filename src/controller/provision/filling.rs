//! This file has the copier fill the storage that an attempt has made. It does no I/O.
//!
//! The attempt keeps its source from a `delete`, a `detach` and an attach elsewhere. So it neither fails nor succeeds until
//! the agents have said that both volumes are unmounted.

use flexor_api::{
    Action, ArchiveIn, CANCELLED_ANNOTATION, CopySpec, Cut, DEFAULT_PAUSE_SECONDS, FlexTask,
    FlexTaskSpec, LAST_NODE_ANNOTATION, LAST_NODE_OPTION, Problem,
};
use kube::ResourceExt;

use super::{
    attempts::{is_wanted, subject},
    source::{Source, has_atomic_clone, is_being_deleted},
    step::{PROVISIONING_FAILED, Planner, Step},
};
use crate::controller::{
    cache::{Snapshot, Term},
    objects::{Attempt, StoredSnapshot, Volume, reference},
    tasks::{Subject, capabilities_on, is_gone, provisioning_task, remedy_for, task_name},
};

pub enum Filling {
    Running,
    Done(Cut),
    Failed(String),
}

fn source_of<'a>(attempt: &Attempt, snapshot: &'a Snapshot) -> Result<Source<'a>, String> {
    let Some(handle) = &attempt.reading.snapshot else {
        let volume = attempt
            .source
            .as_ref()
            .and_then(|name| snapshot.volumes.get(name));
        let bound = volume.filter(|own| own.status.phase == "Bound");
        return bound
            .map(Source::of_volume)
            .ok_or("The claim to copy has been deleted".to_owned());
    };
    let exists = |own: &StoredSnapshot| match attempt.reading.packs {
        true => (snapshot.attempts.with(Term::Volume(own.volume.name())))
            .any(|own| own.failure.is_none()),
        false => {
            snapshot.contents.any_has(Term::Volume(own.volume.name()))
                && !is_being_deleted(own, snapshot)
        }
    };
    let stored = StoredSnapshot::read(handle)
        .filter(exists)
        .ok_or("The snapshot to copy has been deleted")?;
    Ok(Source::of_snapshot(stored, attempt.reading.secret.clone()))
}

/// Returns what the tasks of this attempt are to copy, or why it cannot go on.
pub fn copy_spec(
    attempt: &Attempt,
    action: Action,
    snapshot: &Snapshot,
) -> Result<CopySpec, String> {
    let (source, new, node) = (
        source_of(attempt, snapshot)?,
        &attempt.volume,
        &attempt.node,
    );
    let volume = &*source.volume;
    if action != Action::Clone {
        source
            .check_writers(attempt.reader(), snapshot)
            .map_err(|cause| format!("The copy cannot be made, since {cause}"))?;
    }
    let mut read =
        reference(volume).map_err(|error| format!("The source is not valid: {error}"))?;
    if let Some((namespace, claim)) = volume.first_claim().filter(|_| source.stored.is_some()) {
        (read.namespace, read.claim) = (Some(namespace.to_owned()), claim.to_owned());
    }
    read.read_only |= source.has_only_readers(snapshot);
    let last = volume
        .annotations()
        .get(LAST_NODE_ANNOTATION)
        .filter(|own| !own.is_empty());
    read.options
        .extend(last.map(|own| (LAST_NODE_OPTION.to_owned(), own.clone())));
    let has_clone = capabilities_on(node, &read.driver, snapshot).is_some_and(|own| own.clone);
    let is_clone_atomic = has_atomic_clone(node, &read.driver, snapshot);
    let is_alone = attempt.reader() == node && source.check_writers(node, snapshot).is_ok();
    let peer = |action| task_name(action, Subject::Attempt(attempt));
    Ok(CopySpec {
        is_shared: volume.has_no_attach_step()
            && volume.hostname().is_none()
            && !read.read_only
            && source.stored.is_none(),
        source: read,
        source_secret: source.secret.clone().or_else(|| volume.mount_secret()),
        is_block: source.is_block(),
        assumes_blank: new.assumes_blank(),
        max_pause_seconds: attempt
            .reading
            .max_pause_seconds
            .unwrap_or(DEFAULT_PAUSE_SECONDS),
        may_clone: has_clone
            && !attempt.reading.packs
            && source.suits_clone(new, node, snapshot)
            && (is_clone_atomic || is_alone),
        is_clone_atomic,
        archive: match source.stored.is_some_and(|own| own.is_archive) {
            true => Some(ArchiveIn::Source),
            false => attempt.reading.packs.then_some(ArchiveIn::Destination),
        },
        peer: match action {
            Action::Send => peer(Action::Receive),
            Action::Receive => peer(Action::Send),
            _ => String::new(),
        },
        address: (snapshot.nodes.get(node).and_then(|own| own.address()))
            .unwrap_or_default()
            .to_owned(),
    })
}

/// The first side is the one that writes.
pub fn sides(attempt: &Attempt) -> Vec<(Action, &str)> {
    match attempt.reader() == attempt.node {
        true => vec![(Action::Copy, &*attempt.node)],
        false => vec![
            (Action::Receive, &*attempt.node),
            (Action::Send, attempt.reader()),
        ],
    }
}

/// `volume` is the attempt's, with the outputs of `provision`.
pub fn plan<'a>(planner: &mut Planner<'a>, attempt: &'a Attempt, volume: &Volume) -> Filling {
    let (snapshot, about, sides) = (planner.snapshot, Subject::Attempt(attempt), sides(attempt));
    let found = Vec::from_iter(
        sides
            .iter()
            .map(|(action, _)| planner.board.follow(*action, about)),
    );
    let tasks = || found.iter().flatten().copied();
    let running = Vec::from_iter(
        tasks().filter(|own| own.result().is_none() && !is_gone(&own.spec.node, snapshot)),
    );
    let cut_of = |task: &FlexTask| task.result().filter(|own| own.error.is_none())?.cut;
    if let Some(cut) = found[0].and_then(cut_of) {
        // A whole copy does not wait for a reader that is lost.
        if running
            .iter()
            .any(|own| snapshot.is_reachable(&own.spec.node))
        {
            return Filling::Running;
        }
        let paused = tasks()
            .filter_map(cut_of)
            .map(|own| own.paused_milliseconds)
            .max();
        return Filling::Done(Cut {
            paused_milliseconds: paused.unwrap_or(0),
            ..cut
        });
    }
    let missing = sides.iter().zip(&found).filter(|(_, task)| task.is_none());
    let specs = missing.map(|((action, node), _)| {
        let task = provisioning_task(node, *action, volume)
            .ok_or("The outputs of provision are not valid options")?;
        let copy = Some(copy_spec(attempt, *action, snapshot)?.into());
        Ok(FlexTaskSpec {
            copy,
            secret: volume.mount_secret(),
            ..task
        })
    });
    let failure = (tasks().find_map(|own| own.annotations().get(CANCELLED_ANNOTATION).cloned()))
        .or_else(|| {
            tasks().find_map(|own| {
                Some(format!(
                    "On {}, {}",
                    own.spec.node,
                    own.result()?.error.as_ref()?
                ))
            })
        })
        .or_else(|| (!is_wanted(attempt, snapshot)).then(|| "The copy is cancelled".to_owned()))
        .or_else(|| {
            is_gone(attempt.reader(), snapshot)
                .then(|| format!("The source's node {} is gone", attempt.reader()))
        });
    match failure.map_or_else(|| specs.collect::<Result<Vec<_>, String>>(), Err) {
        Err(cause) if running.is_empty() => return Filling::Failed(cause),
        Err(cause) => {
            let uncancelled = running.iter().filter(|own| !own.is_cancelled());
            planner
                .steps
                .extend(uncancelled.map(|task| Step::Cancel(task, cause.clone())));
        }
        Ok(specs) if planner.may_try(attempt.uid()) => specs
            .into_iter()
            .for_each(|spec| planner.board.start(about, spec)),
        Ok(_) => {}
    }
    report(planner, attempt, &running);
    Filling::Running
}

fn report(planner: &mut Planner, attempt: &Attempt, running: &[&FlexTask]) {
    let (snapshot, about) = (planner.snapshot, subject(attempt, planner.snapshot));
    let trouble = running.iter().rev().find_map(|task| match &task.spec.node {
        node if !snapshot.is_reachable(node) => Some(format!(
            "The copy waits for {node}, which is not Ready or has no Ready agent. {}",
            remedy_for(node, snapshot)
        )),
        node => Some(format!(
            "The copy is tried again. On {node}, {}",
            task.status.as_ref()?.error.as_ref()?
        )),
    });
    if let Some(message) = trouble {
        return planner.warn(
            attempt.uid(),
            about,
            Problem::new(PROVISIONING_FAILED, message),
        );
    }
    // The sender knows most, until it has ended.
    let progress = running
        .iter()
        .rev()
        .find_map(|task| Some((&task.spec.node, task.status.as_ref()?.progress.as_ref()?)));
    if let Some((node, progress)) = progress {
        planner.report_progress(
            attempt.uid(),
            about,
            Problem::new("Copying", format!("{node}: {progress}")),
        );
    }
}
