//! Counts the node's volumes for its FlexNode, when their states have changed.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use flexor_api::{DriverVolumes, MountFailures, NodeVolumes, UnhealthyVolume, abbreviate};
use tokio::sync::watch;

use super::listing;
use crate::volumes::{
    context::Context,
    table::entry::{Entry, State},
};

const LISTED_VOLUMES: usize = 5;
const MESSAGE_BYTES: usize = 300;
/// A pod's volumes come and go together.
const DEBOUNCE_DELAY: Duration = Duration::from_secs(1);
/// With the delay above, this limits how often pods that come and go can make the agent write its status.
const PAUSE: Duration = Duration::from_secs(4);

pub async fn keep_summarizing(cx: Arc<Context>, summary: watch::Sender<Option<NodeVolumes>>) {
    let (mut pods, mut offers) = (cx.pods.clone(), cx.catalogue.offers.clone());
    loop {
        let mut entries = listing::list(&cx);
        entries
            .retain(|entry| entry.unhealthy || !entry.target.starts_with(cx.layout.test_targets()));
        let serving = |driver: &str| cx.catalogue.serving_revision(&driver.parse().ok()?);
        let new = summarize(&entries, serving, summary.borrow().as_ref());
        let has_faults = new.unhealthy > 0;
        if summary.send_if_modified(|old| old.replace(new.clone()) != Some(new)) {
            tokio::time::sleep(PAUSE).await;
        }
        tokio::select! {
            () = cx.table.state_changed() => {}
            Ok(()) = offers.changed() => {}
            // A volume that failed to mount ends with its pod, and no call says so.
            () = pods.changed(), if has_faults => {}
        }
        tokio::time::sleep(DEBOUNCE_DELAY).await;
    }
}

/// `serving` gives a driver's serving revision. It has none for a name that is no driver's, which a pod's author
/// can write.
fn summarize(
    entries: &[Entry],
    serving: impl Fn(&str) -> Option<String>,
    earlier: Option<&NodeVolumes>,
) -> NodeVolumes {
    let mut drivers = BTreeMap::<&str, DriverVolumes>::new();
    for entry in entries {
        let Some((driver, revision)) =
            (entry.driver.as_deref()).and_then(|name| Some((name, serving(name)?)))
        else {
            continue;
        };
        let counts = drivers.entry(driver).or_insert_with(|| DriverVolumes {
            driver: driver.to_owned(),
            ..Default::default()
        });
        counts.total += 1;
        counts.unhealthy += u32::from(entry.unhealthy);
        if entry.state == State::Ready && entry.revision.as_ref() == Some(&revision) {
            counts.mounted_revision = Some(revision);
        } else if entry.failed_revision.as_ref() == Some(&revision) {
            let old = earlier.and_then(|all| all.of_driver(driver)?.mount_failures.as_ref());
            let failures =
                (counts.mount_failures).get_or_insert_with(|| first_failure(entry, revision, old));
            failures.volumes += 1;
            let suspect = (entry.first_failed_revision.clone())
                .filter(|first| !failures.suspects.contains(first));
            // A volume that has begun to fail with this revision says more about it than one that failed before.
            if suspect.as_ref() == Some(&failures.revision) {
                let named = first_failure(entry, failures.revision.clone(), old);
                (failures.first, failures.message) = (named.first, named.message);
            }
            failures.suspects.extend(suspect);
        }
    }
    let unhealthy = || entries.iter().filter(|entry| entry.unhealthy);
    let name = |entry: &Entry| UnhealthyVolume {
        namespace: entry.namespace.clone(),
        pod: entry.pod.clone(),
        volume: entry.volume.clone(),
        // Each retry of a failed mount would otherwise change the status twice.
        state: format!(
            "{:?}",
            if entry.state == State::Mounting || entry.failed_revision.is_some() {
                State::Failed
            } else {
                entry.state
            }
        ),
    };
    NodeVolumes {
        total: entries.len() as u32,
        unhealthy: unhealthy().count() as u32,
        first_unhealthy: unhealthy().take(LISTED_VOLUMES).map(name).collect(),
        drivers: drivers.into_values().collect(),
    }
}

/// A driver's error may have a time in it, so the volume keeps its first message.
fn first_failure(entry: &Entry, revision: String, old: Option<&MountFailures>) -> MountFailures {
    let first = format!("{}/{}/{}", entry.namespace, entry.pod, entry.volume);
    let kept = old.filter(|old| (&old.revision, &old.first) == (&revision, &first));
    let message =
        (kept.map(|old| &old.message)).or(entry.last_error.as_ref().map(|error| &error.text));
    MountFailures {
        message: abbreviate(message.map_or("", String::as_str), MESSAGE_BYTES),
        volumes: 0,
        suspects: vec![],
        revision,
        first,
    }
}

#[cfg(test)]
mod tests {
    use flexor_api::Aged;

    use super::*;
    use crate::{cluster::pod::PodId, volumes::table::entry::Type};

    fn failing(driver: &str, state: State, error: &str) -> Entry {
        let mut entry = Entry::new(PodId::default(), "data", Type::Flex, "/target".as_ref())
            .with_driver(driver, String::new());
        entry.last_error = Some(Aged {
            text: error.to_owned(),
            age_seconds: 0,
        });
        (entry.failed_revision, entry.unhealthy, entry.state) =
            (Some("new".to_owned()), true, state);
        entry
    }

    #[test]
    fn a_retry_changes_nothing_and_an_unknown_driver_gets_no_counts() {
        let serving = |driver: &str| (driver == "a/b").then(|| "new".to_owned());
        let at = |state, error| {
            Vec::from_iter(
                ["a/b", "a/b", "1", "2", "3", "4"].map(|driver| failing(driver, state, error)),
            )
        };
        let first = summarize(&at(State::Failed, "at 10:00"), serving, None);
        assert_eq!(
            (
                first.unhealthy,
                first.first_unhealthy.len(),
                first.drivers.len()
            ),
            (6, LISTED_VOLUMES, 1)
        );
        assert_eq!(first.drivers[0].mount_failures.as_ref().unwrap().volumes, 2);
        assert_eq!(
            summarize(&at(State::Mounting, "at 10:01"), serving, Some(&first)),
            first
        );
        let mended = summarize(
            &at(State::Failed, ""),
            |_| Some("mended".to_owned()),
            Some(&first),
        );
        assert!(
            mended
                .drivers
                .iter()
                .all(|own| own.mount_failures.is_none())
        );
    }
}
