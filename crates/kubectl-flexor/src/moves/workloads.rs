//! Makes up the pods that stopped workloads would create. An unused claim must go where its next pod can run, and together with
//! that pod's other claims.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    batch::v1::CronJob,
    core::v1::{
        PersistentVolumeClaim, PersistentVolumeClaimVolumeSource, Pod, PodTemplateSpec, Volume,
    },
};
use kube::{ResourceExt, api::ObjectMeta};

use crate::{cluster::Cluster, error::Error, pods};

pub async fn future_pods(
    cluster: &Cluster,
    claims: &[PersistentVolumeClaim],
    present: &[Pod],
) -> Result<Vec<Pod>, Error> {
    let (sets, deployments, cron_jobs) = tokio::try_join!(
        cluster.list::<StatefulSet>(None),
        cluster.list::<Deployment>(None),
        cluster.list::<CronJob>(None)
    )?;
    let mut all = Vec::from_iter(sets.iter().flat_map(|own| of_stateful_set(own, claims)));
    all.extend(
        deployments
            .iter()
            .filter_map(|own| Some(of_template(&own.metadata, &own.spec.as_ref()?.template))),
    );
    all.extend(cron_jobs.iter().filter_map(|own| {
        Some(of_template(
            &own.metadata,
            &own.spec.as_ref()?.job_template.spec.as_ref()?.template,
        ))
    }));
    let claims_of =
        |pod: &Pod| Vec::from_iter(pods::claims(pod).map(|claim| (pod.namespace(), claim)));
    let used = BTreeSet::from_iter(present.iter().flat_map(claims_of));
    all.retain(|pod| claims_of(pod).iter().any(|own| !used.contains(own)));
    Ok(all)
}

fn of_template(owner: &ObjectMeta, template: &PodTemplateSpec) -> Pod {
    let labels = template
        .metadata
        .as_ref()
        .and_then(|own| own.labels.clone());
    let mut spec = template.spec.clone().unwrap_or_default();
    // Such a pod would make its claims by itself.
    spec.volumes
        .get_or_insert_default()
        .retain(|own| own.ephemeral.is_none());
    Pod {
        metadata: ObjectMeta {
            name: owner.name.clone(),
            namespace: owner.namespace.clone(),
            labels,
            ..ObjectMeta::default()
        },
        spec: Some(spec),
        status: None,
    }
}

/// Gives one pod for each ordinal that has a claim.
fn of_stateful_set(set: &StatefulSet, claims: &[PersistentVolumeClaim]) -> Vec<Pod> {
    let Some(spec) = &set.spec else { return vec![] };
    let prefixes = Vec::from_iter(
        (spec.volume_claim_templates.iter().flatten())
            .map(|own| format!("{}-{}-", own.name_any(), set.name_any())),
    );
    let names = (claims
        .iter()
        .filter(|own| own.metadata.namespace == set.metadata.namespace))
    .filter_map(|own| own.metadata.name.as_ref());
    let ordinals = names.flat_map(|name| {
        prefixes
            .iter()
            .filter_map(|prefix| name.strip_prefix(prefix)?.parse::<u32>().ok())
    });
    let pod = |ordinal: u32| {
        let mut pod = of_template(&set.metadata, &spec.template);
        pod.metadata.name = Some(format!("{}-{ordinal}", set.name_any()));
        let volumes = prefixes.iter().map(|prefix| Volume {
            persistent_volume_claim: Some(PersistentVolumeClaimVolumeSource {
                claim_name: format!("{prefix}{ordinal}"),
                read_only: None,
            }),
            ..Volume::default()
        });
        pod.spec
            .get_or_insert_default()
            .volumes
            .get_or_insert_default()
            .extend(volumes);
        pod
    };
    BTreeSet::from_iter(ordinals.chain(prefixes.is_empty().then_some(0)))
        .into_iter()
        .map(pod)
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn each_ordinal_of_a_stateful_set_has_its_own_claims_and_none_of_a_set_with_a_longer_name() {
        let named = |name: &str| json!({"metadata": {"name": name, "namespace": "shop"}});
        let mut set = named("db");
        set["spec"] = json!({"selector": {}, "template": {}, "volumeClaimTemplates": [named("data"), named("wal")]});
        let claims = ["data-db-0", "wal-db-0", "wal-db-3", "data-db-old-1"]
            .map(|name| from_value(named(name)).unwrap());
        let made = of_stateful_set(&from_value(set).unwrap(), &claims);
        let claims = Vec::from_iter(
            made.iter()
                .map(|pod| Vec::from_iter(pods::claims(pod)).join(" ")),
        );
        assert_eq!(claims, ["data-db-0 wal-db-0", "data-db-3 wal-db-3"]);
    }
}
