//! Counts volumes for the statuses of FlexDrivers. It does no I/O.

use flexor_api::{FlexDriver, FlexDriverStatus};
use kube::ResourceExt;

use super::{plan::TargetNode, status::format_names};

/// Failed mounts of a stable revision change no condition, since one tenant's options can cause them.
pub fn add_volumes(status: &mut FlexDriverStatus, driver: &FlexDriver, targets: &[TargetNode]) {
    let reports = Vec::from_iter(
        targets
            .iter()
            .filter_map(|target| Some((target, target.volumes_of(driver)?))),
    );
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
