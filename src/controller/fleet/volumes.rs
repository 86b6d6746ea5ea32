//! Counts volumes for the statuses of FlexDrivers and FlexNodes. It does no I/O.

use std::collections::BTreeMap;

use flexor_api::{FlexDriver, FlexDriverStatus, FlexNodeStatus, HOSTNAME_LABEL};
use kube::ResourceExt;

use super::{plan::TargetNode, status::format_names};
use crate::controller::context::Snapshot;

/// Returns each FlexNode whose count of local volumes is out of date, with the right count.
pub fn wrong_local_counts(snapshot: &Snapshot) -> Vec<(&String, u32)> {
    let by_hostname = BTreeMap::from_iter(
        (snapshot.nodes.iter())
            .filter_map(|(name, node)| Some((&**node.labels().get(HOSTNAME_LABEL)?, &**name))),
    );
    let mut counts = BTreeMap::<&str, u32>::new();
    for volume in snapshot.volumes.values() {
        if let Some(node) = volume
            .home_node()
            .or_else(|| by_hostname.get(volume.hostname()?).copied())
        {
            *counts.entry(node).or_default() += 1;
        }
    }
    let wrong = snapshot.flex_nodes.iter().filter_map(|(name, node)| {
        let count = counts.get(&**name).copied().unwrap_or(0);
        // During an upgrade this waits, since a running agent of another version may undo each write.
        let is_settled = |own: &&FlexNodeStatus| {
            own.agent_version == env!("CARGO_PKG_VERSION") || !snapshot.reachable.contains(name)
        };
        let status = node.status.as_ref().filter(is_settled)?;
        (status.local_volumes != count).then_some((name, count))
    });
    wrong.collect()
}

/// Failed mounts change no condition and hold no rollout, since one tenant's options can cause them.
pub fn add_volumes(status: &mut FlexDriverStatus, driver: &FlexDriver, targets: &[TargetNode]) {
    let reports = Vec::from_iter(targets.iter().filter_map(|target| {
        let volumes = target.flex_node?.status.as_ref()?.volumes.as_ref()?;
        Some((target, volumes.of_driver(&driver.spec.driver)?))
    }));
    // A node can report any number.
    let sum = |counts: Vec<u32>| {
        counts
            .into_iter()
            .fold(0, u32::saturating_add)
            .min(i32::MAX as u32)
    };
    status.volumes = sum(reports.iter().map(|(_, own)| own.total).collect());
    // No one heals or updates the volumes of a lost agent.
    status.unhealthy_volumes = sum((reports.iter())
        .map(|(target, own)| {
            if target.is_lost {
                own.total
            } else {
                own.unhealthy
            }
        })
        .collect());
    let failures = Vec::from_iter(reports.iter().filter_map(|(target, own)| {
        let failures = own.mount_failures.as_ref().filter(|_| !target.is_lost)?;
        (Some(&failures.revision) == status.revision.as_ref()).then_some((target.name, failures))
    }));
    let Some((_, first)) = failures.first() else {
        return;
    };
    let has_earlier = status
        .history
        .iter()
        .any(|own| own.revision != first.revision);
    let remedy = match has_earlier {
        true => format!(
            ". If the revision is the cause, run kubectl flexor rollout undo {}",
            driver.name_any()
        ),
        false => String::new(),
    };
    let cause = format!("{}: {}", first.first, first.message);
    status.warnings.push(format!(
        "The revision {} fails to mount volumes on {} ({} in all), such as {}{remedy}",
        first.revision,
        format_names(&Vec::from_iter(failures.iter().map(|(node, _)| *node))),
        sum(failures.iter().map(|(_, own)| own.volumes).collect()),
        flexor_api::abbreviate(&cause, 1024),
    ));
}
