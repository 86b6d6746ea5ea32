//! Computes the desired state of each driver on this node, and which drivers the node can offer to
//! volumes. This module does no I/O.

use std::time::Duration;

use flexor_api::{DeletionPolicy, DriverName, FlexDriver, Problem, TestVolume, owner_of};
use kube::ResourceExt;

use super::{context::ProgressByDriver, repair::Policy};
use crate::{
    cluster::assignment::Assignment,
    drivers::catalogue::{Availability, Offer, Offers},
    state::shim::Rules,
};

/// The desired state of one driver on this node.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Desired {
    /// The desired state has not been received from the API server. The worker keeps repairing the
    /// installed revision.
    #[default]
    Unknown,
    Run(RunSpec),
    /// The FlexDriver cannot be decoded, for example because it is from a newer release. The
    /// installed revision stays.
    Unreadable {
        resource: String,
        revision: String,
        problem: Problem,
    },
    /// `retain` is `None` when the FlexDriver no longer exists. Its deletion policy is then known
    /// only from the node's own record.
    Remove {
        retain: Option<bool>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct RunSpec {
    pub resource: String,
    pub revision: String,
    pub timeout: Duration,
    pub probe_period: Duration,
    pub retain: bool,
    pub test_volume: Option<TestVolume>,
    pub is_stable: bool,
    pub policy: Box<Policy>,
}

pub fn desired_state(assignment: &Assignment, driver: &DriverName) -> Desired {
    let (Some(node), Some(drivers)) = (&assignment.node, &assignment.drivers) else {
        return Desired::Unknown;
    };
    let retains = |declared: &FlexDriver| declared.spec.deletion_policy == DeletionPolicy::Retain;
    match node
        .spec
        .drivers
        .iter()
        .find(|grant| grant.driver == driver.as_str())
    {
        Some(grant) => {
            // The FlexNode and FlexDriver watches are not synchronized, so a FlexDriver may arrive
            // shortly after its grant.
            let Some(declared @ FlexDriver { spec, .. }) = drivers.get(&grant.name) else {
                return Desired::Unknown;
            };
            if let Some(problem) = spec.decode_problem().filter(|_| !spec.is_usable()) {
                return Desired::Unreadable {
                    resource: grant.name.clone(),
                    revision: grant.revision.clone(),
                    problem,
                };
            }
            let rules = Rules {
                resource: grant.name.clone(),
                timeout_seconds: spec.timeout_seconds,
                verify_mount: spec.verify_mount,
                inline_volumes: spec.inline_volumes.clone(),
                namespaces: None,
            };
            Desired::Run(RunSpec {
                resource: grant.name.clone(),
                revision: grant.revision.clone(),
                timeout: spec.timeout(),
                probe_period: Duration::from_secs(spec.probe_period_seconds.into()),
                retain: retains(declared),
                test_volume: spec.test_volume().cloned(),
                is_stable: (declared.status.as_ref())
                    .is_some_and(|own| own.stable_revision.as_ref() == Some(&grant.revision)),
                policy: Box::new(Policy {
                    existing_file: spec.existing_file,
                    rules,
                }),
            })
        }
        None => {
            let declared = owner_of(drivers.values(), driver.as_str());
            Desired::Remove {
                retain: declared
                    .filter(|declared| declared.spec.is_usable())
                    .map(|declared| {
                        retains(declared) && declared.metadata.deletion_timestamp.is_some()
                    }),
            }
        }
    }
}

pub fn offers(assignment: &Assignment, progress_by_driver: &ProgressByDriver) -> Offers {
    let drivers = assignment.drivers.as_ref()?;
    let offer = |name: &str| {
        let (driver, declared): (DriverName, _) =
            (name.parse().ok()?, owner_of(drivers.values(), name)?);
        let desired = desired_state(assignment, &driver);
        let availability = progress_by_driver
            .get(&driver)
            .map_or(Availability::NotGranted, |progress| {
                progress.availability.clone()
            });
        let is_being_removed = declared.metadata.deletion_timestamp.is_some()
            || matches!(desired, Desired::Remove { .. });
        Some((
            driver,
            Offer {
                resource: declared.name_any(),
                uid: declared.uid(),
                spec: declared.spec.clone(),
                availability,
                is_being_removed,
            },
        ))
    };
    Some(
        drivers
            .values()
            .filter_map(|declared| offer(&declared.spec.driver))
            .collect(),
    )
}
