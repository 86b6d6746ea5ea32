//! Lists the volume table for `flexor volumes`, and exports the metrics that count the volumes.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use super::native;
use crate::{
    host::{exec::call_lock::CallLock, mount},
    state::{
        shim::Pin,
        volume::{Kind, Phase, Publication},
    },
    telemetry::metrics,
    volumes::{
        context::Context,
        table::{
            entry::{Aged, Entry, State, Type},
            row::{DeviceRow, MountRow},
        },
    },
};

pub fn recorded(publication: Publication) -> Entry {
    let mut entry = Entry::new(
        publication.pod,
        &publication.name,
        Type::Live,
        &publication.target,
    );
    if let Kind::Flex(volume) = publication.kind {
        entry.kind = Type::Flex;
        entry.driver = Some(volume.driver.name.to_string());
        entry.revision = volume.driver.pinned.map(|pinned| pinned.revision);
    }
    entry.state = match publication.phase {
        Phase::Making => State::Mounting,
        Phase::Ready => State::Ready,
        Phase::Removing => State::Unmounting,
    };
    entry.lock_key = publication.volume_id;
    entry
}

/// Counts the entries by type and state. Zero counts are included, so that the time series which an
/// alert uses always exists.
fn counts(entries: &[Entry]) -> Vec<(metrics::Labels, u64)> {
    use State::*;
    let label = |name, value: &dyn std::fmt::Debug| (name, format!("{value:?}").to_lowercase());
    let mut counts = vec![];
    for kind in [Type::Live, Type::Flex, Type::Supervised] {
        for state in [Mounting, Failed, Ready, Stale, Broken, Unmounting] {
            let count = entries
                .iter()
                .filter(|entry| (entry.kind, entry.state) == (kind, state))
                .count();
            counts.push((
                vec![label("type", &kind), label("state", &state)],
                count as u64,
            ));
        }
    }
    counts
}

/// Lists the node's volumes. It does not read any mounted filesystem or wait for any volume's lock.
pub fn list(cx: &Context) -> Vec<Entry> {
    let mut all = BTreeMap::from_iter(
        cx.table
            .with_rows(|key, row: &mut MountRow| Some((key.to_owned(), *row.attempt.clone()?))),
    );
    all.retain(|_, attempt| !cx.pods.is_known_deleted(&attempt.pod_uid));
    let recorded = cx.table.find(|_| true).into_iter().map(recorded);
    let pinned = Pin::all(&cx.layout.state)
        .into_iter()
        .flatten()
        .filter_map(|pin| of_pin(cx, pin));
    for mut found in recorded.chain(pinned) {
        // After a reboot the record still says Ready, even if the attempt to mount the volume again
        // is running or has failed.
        if let Some(attempt) = all
            .get(&found.target)
            .filter(|_| found.state == State::Ready)
        {
            found.state = attempt.state;
        }
        all.insert(found.target.clone(), found);
    }
    // The kubelet removes a native device's folder without a call, once nothing is mounted on it.
    let is_there = |entry: &Entry| {
        entry.kind != Type::Supervised
            || mount::state(&entry.target).is_ok_and(|state| state != mount::State::Missing)
    };
    let devices = cx
        .table
        .with_rows(|_, row: &mut DeviceRow| row.stuck_entry())
        .into_iter()
        .filter(|device| is_there(device));
    all.extend(devices.map(|device| (device.target.clone(), device)));
    let mut entries: Vec<Entry> = all.into_values().map(|found| complete(cx, found)).collect();
    entries
        .sort_by(|a, b| (&a.namespace, &a.pod, &a.volume).cmp(&(&b.namespace, &b.pod, &b.volume)));
    entries
}

/// Adds what changes often, such as the running call and the last error.
fn complete(cx: &Context, mut entry: Entry) -> Entry {
    let (is_unhealthy, is_stale, is_stuck, last_error) =
        cx.table.with_mount(&entry.target, |row| {
            entry.failed_revision = row.failed_revision.clone();
            entry.first_failed_revision = row.first_failed_revision.clone();
            entry.report.used_bytes = (row.space.as_ref()).and_then(|own| Some(own.usage?.0.used));
            (
                row.is_unhealthy,
                row.is_stale(),
                row.unmount_error.is_some(),
                row.last_error.clone(),
            )
        });
    let last_error = last_error.or_else(|| {
        cx.table.with_device(&entry.target, |row| {
            row.stuck
                .as_deref()
                .map(|(_, error, at)| (error.clone(), *at))
        })
    });
    let call =
        (entry.kind != Type::Live).then(|| CallLock::holder(&cx.layout.call_lock(&entry.lock_key)));
    entry.call = call.flatten().map(|(text, age)| Aged {
        text,
        age_seconds: age.as_secs(),
    });
    entry.last_error = last_error.map(|(text, at)| Aged {
        text,
        age_seconds: at.elapsed().as_secs(),
    });
    if let Some(pod) = cx.pods.id_of(&entry.pod_uid) {
        entry.set_pod(pod);
    }
    entry.state = match (
        entry.state,
        entry.kind,
        entry.call.as_ref().map(|call| &*call.text),
    ) {
        // A shim does not record a phase, so the state comes from the running call.
        (_, Type::Supervised, Some("mount")) => State::Mounting,
        (_, Type::Supervised, Some("unmount")) => State::Unmounting,
        (State::Ready, Type::Supervised, _) if is_stuck => State::Unmounting,
        (State::Ready, Type::Live, _) if is_unhealthy => State::Stale,
        (State::Ready, ..) if is_unhealthy => State::Broken,
        (State::Ready, ..) if is_stale => State::Stale,
        (state, ..) => state,
    };
    entry.unhealthy |= match entry.state {
        State::Ready => false,
        State::Mounting => entry.last_error.is_some(),
        State::Unmounting => is_stuck || entry.failed_revision.is_some(),
        State::Failed | State::Stale | State::Broken => true,
    };
    entry.revision = entry.revision.take().or(entry.failed_revision.clone());
    entry
}

fn of_pin(cx: &Context, pin: Pin) -> Option<Entry> {
    let mut found = native::entry_of(cx, &pin.driver, &pin.folder)?;
    (found.revision, found.state) = (Some(pin.revision), State::Ready);
    Some(found)
}

/// The kubelet never unpublishes a volume that failed to mount, so its row is removed when its pod
/// has gone.
pub fn forget_deleted_pods(cx: &Context) {
    let mut with_problems = cx.table.with_rows(|key, row: &mut MountRow| {
        row.attempt
            .take_if(|attempt| cx.pods.is_known_deleted(&attempt.pod_uid));
        (row.is_unhealthy || row.last_error.is_some()).then(|| key.to_owned())
    });
    with_problems.extend(
        cx.table
            .with_rows(|key, row: &mut DeviceRow| row.stuck.is_some().then(|| key.to_owned())),
    );
    let listed = if with_problems.is_empty() {
        vec![]
    } else {
        list(cx)
    };
    let listed: BTreeSet<PathBuf> = listed.into_iter().map(|entry| entry.target).collect();
    for key in with_problems.iter().filter(|key| !listed.contains(*key)) {
        cx.table.forget(key);
        cx.table.clear_problems(key);
    }
}

pub fn export_metrics(cx: &Arc<Context>) {
    let own = cx.clone();
    metrics::gauge("volumes", "The node's volumes", move || counts(&list(&own)));
    let own = cx.clone();
    metrics::gauge(
        "oldest_call_seconds",
        "The age of the oldest call that runs for a pod's volume",
        move || {
            let ages = list(&own)
                .into_iter()
                .filter_map(|entry| Some(entry.report.call?.age_seconds));
            vec![(vec![], ages.max().unwrap_or(0))]
        },
    );
}
