//! Describes the volumes that a FlexQuery selects. It reads no mounted filesystem, and waits for no volume's lock.

use flexor_api::{FlexAnswerSpec, FlexQuerySpec, VolumeReport};

use super::listing;
use crate::volumes::{context::Context, flex, table::entry::Entry};

/// The API server stores objects of up to 1.5 MiB.
const MAX_ANSWER_BYTES: usize = 1 << 20;

pub fn answer(cx: &Context, query: &FlexQuerySpec) -> FlexAnswerSpec {
    let matches =
        |wanted: &Option<String>, own: &str| wanted.as_ref().is_none_or(|wanted| wanted == own);
    let mut entries = listing::list(cx);
    entries.retain(|entry| {
        matches(&query.namespace, &entry.namespace) && matches(&query.pod_uid, &entry.pod_uid)
    });
    // If not all fit, those with a fault matter most.
    entries.sort_by_key(|entry| !entry.unhealthy);
    let (count, mut bytes) = (entries.len(), 0);
    let reports = (entries.into_iter()).map(|entry| report(cx, entry, query.pod_uid.is_some()));
    let volumes = Vec::from_iter(reports.take_while(|report| {
        bytes += serde_json::json!(report).to_string().len();
        bytes <= MAX_ANSWER_BYTES
    }));
    FlexAnswerSpec {
        node: cx.node.clone(),
        omitted: (count - volumes.len()) as u32,
        volumes,
        ..FlexAnswerSpec::default()
    }
}

fn report(cx: &Context, entry: Entry, with_logs: bool) -> VolumeReport {
    let (versions, recent_calls) = cx.table.with_mount(&entry.target, |row| {
        let followed = row
            .followed
            .iter()
            .filter_map(|own| own.upgrade()?.shown_version());
        let mut versions = Vec::from_iter(followed);
        // If two sources name one object, the older version is the one that stays in the map.
        versions.sort_by_key(|(_, version)| std::cmp::Reverse(*version));
        (versions, with_logs.then(|| row.calls.reports()))
    });
    VolumeReport {
        daemon_output: with_logs
            .then(|| flex::daemon_output(cx, &entry.target))
            .flatten()
            .unwrap_or_default(),
        recent_calls: recent_calls.unwrap_or_default(),
        versions: (versions.into_iter())
            .map(|(object, version)| (object, version.to_string()))
            .collect(),
        driver: (entry.driver.as_ref()).map(|name| flexor_api::abbreviate(name, 253)),
        ..entry.report
    }
}
