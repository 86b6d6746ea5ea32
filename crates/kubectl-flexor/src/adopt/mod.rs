//! Implements `kubectl flexor adopt`. It makes one write for each volume, from which the controller does the rest. So an
//! interruption leaves nothing half done.

mod facts;
pub mod plan;

use std::{
    collections::BTreeSet,
    io::IsTerminal,
    time::{Duration, Instant},
};

use flexor_api::{
    FLEX_CSI_DRIVER, MOUNT_CSI_DRIVER, PROVISIONED_BY_ANNOTATION, Replacement, was_seen_with,
};
use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::VolumeAttachment,
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
};
use serde_json::json;

use self::facts::Facts;
pub use self::plan::Refusal;
use crate::{
    cluster::{Cluster, DryRun, timeout},
    error::Error,
    names,
    output::{Printer, printable},
    pods,
};

/// Each claim is Lost until Kubernetes binds it again, and Kubernetes makes only 20 writes a second.
const AT_ONCE: usize = 8;
const PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Flags {
    /// The claims, each as pvc/NAME
    #[arg(value_name = "CLAIM", required_unless_present = "all", conflicts_with_all = ["all", "all_namespaces"])]
    claims: Vec<String>,
    /// Adopt each claim of the namespace that can be adopted
    #[arg(long)]
    all: bool,
    /// With --all, those of every namespace
    #[arg(long, short = 'A')]
    all_namespaces: bool,
    #[command(flatten)]
    dry_run: DryRun,
    /// How long to wait for each claim. 0 is for ever
    #[arg(long, default_value = "2m", value_name = "TIME", value_parser = timeout)]
    timeout: Duration,
}

struct Adoption<'a> {
    cluster: &'a Cluster,
    flags: &'a Flags,
    facts: &'a Facts,
}

fn volume_name(claim: &PersistentVolumeClaim) -> &str {
    let name = claim
        .spec
        .as_ref()
        .and_then(|own| own.volume_name.as_deref());
    name.unwrap_or_default()
}

pub async fn run(cluster: &Cluster, printer: &Printer, flags: &Flags) -> Result<(), Error> {
    adopt_all(cluster, printer, flags).await.map_err(|error| match error {
        Error::Forbidden(cause) => Error::Usage(format!(
            "{cause}. To adopt, you need flexor-view, and the rights to edit PersistentVolumes, and ConfigMaps in Flexor's namespace"
        )),
        other => other,
    })
}

async fn adopt_all(cluster: &Cluster, printer: &Printer, flags: &Flags) -> Result<(), Error> {
    let (mut claims, mut facts) = tokio::try_join!(claims(cluster, flags), Facts::read(cluster))?;
    claims.retain(|claim| !flags.all || is_candidate(claim, &facts));
    facts
        .survey(cluster, &Vec::from_iter(claims.iter().map(volume_name)))
        .await?;
    let adoption = Adoption {
        cluster,
        flags,
        facts: &facts,
    };
    let note = if flags.dry_run.is_set() {
        " (dry run)"
    } else {
        ""
    };
    let (mut items, mut failures) = (vec![], 0);
    for (number, batch) in claims.chunks(AT_ONCE).enumerate() {
        if std::io::stderr().is_terminal() {
            let done = number * AT_ONCE;
            eprintln!(
                "Waiting for {} of {} claims...",
                claims.len() - done,
                claims.len()
            );
        }
        let mut pods = vec![];
        for namespace in
            BTreeSet::from_iter(batch.iter().map(|own| own.metadata.namespace.as_deref()))
        {
            pods.append(&mut cluster.list(namespace).await?);
        }
        let outcomes =
            futures::future::join_all(batch.iter().map(|claim| adoption.adopt(claim, &pods))).await;
        for (claim, outcome) in batch.iter().zip(outcomes) {
            let (namespace, name) = (claim.namespace().unwrap_or_default(), claim.name_any());
            let object = format!("persistentvolumeclaim/{name} in {namespace}");
            let (result, error) = match outcome {
                Ok(result) => (result, None),
                Err(error @ Error::Forbidden(_)) => return Err(error),
                Err(error) => ("not adopted", Some(error.to_string())),
            };
            match &error {
                None => printer.progress(&format!("{object} {result}{note}"))?,
                Some(error) => eprintln!("{}", printable(&format!("{object} {result}: {error}"))),
            }
            failures += usize::from(error.is_some());
            items.push(json!({"namespace": namespace, "name": name, "volume": volume_name(claim), "result": result, "error": error}));
        }
    }
    if claims.is_empty() {
        eprintln!("No claims to adopt.");
    }
    printer.print(&json!({"items": items}), || Ok(()))?;
    match failures {
        0 => Ok(()),
        _ => Err(Error::Findings(format!(
            "{failures} of {} claims are not adopted",
            claims.len()
        ))),
    }
}

async fn claims(cluster: &Cluster, flags: &Flags) -> Result<Vec<PersistentVolumeClaim>, Error> {
    let namespace = (!flags.all_namespaces).then_some(&*cluster.namespace);
    if flags.all {
        return cluster.list(namespace).await;
    }
    let mut claims = vec![];
    for text in &flags.claims {
        let claim = cluster.get(namespace, names::claim(text)?).await?;
        if !claims.contains(&claim) {
            claims.push(claim);
        }
    }
    Ok(claims)
}

/// Whether `--all` means this claim. One that it means and has to refuse makes the command fail.
fn is_candidate(claim: &PersistentVolumeClaim, facts: &Facts) -> bool {
    let is_meant = |old| match facts.replacement(claim, old) {
        Err(Refusal::Foreign | Refusal::NeedsAttachment) => false,
        Err(Refusal::NotOnOneNode) => plan::is_provisioned(old),
        _ => true,
    };
    facts.begun.contains(volume_name(claim))
        || facts.volumes.get(volume_name(claim)).is_some_and(is_meant)
}

impl Adoption<'_> {
    /// Returns the words for the result.
    async fn adopt(
        &self,
        claim: &PersistentVolumeClaim,
        pods: &[Pod],
    ) -> Result<&'static str, Error> {
        let (Self { cluster, facts, .. }, name) = (self, volume_name(claim));
        let began = Instant::now();
        if !facts.begun.contains(name) {
            let listed = facts.volumes.get(name).ok_or(Refusal::NotBound)?;
            plan::check_bound(claim, listed)?;
            if plan::csi_driver(listed) == Some(MOUNT_CSI_DRIVER) {
                return Ok("already adopted");
            }
            facts.replacement(claim, listed)?;
            if let Some(pod) = pods.iter().find(|pod| pods::holds_claim(pod, claim)) {
                return Err(Refusal::InUse(pod.name_any()).into());
            }
            // A volume stays attached for some seconds after its pod has gone.
            while plan::csi_driver(listed).is_some()
                && !self.flags.dry_run.is_set()
                && self.is_attached(name).await?
            {
                self.pause(
                    began,
                    "its VolumeAttachment to go: see kubectl get volumeattachments",
                    10,
                )
                .await?;
            }
            let old: PersistentVolume = cluster.get(None, name).await?;
            plan::check_bound(claim, &old)?;
            self.ask_for(&facts.replacement(claim, &old)?).await?;
        }
        while !self.flags.dry_run.is_set() && !self.is_done(claim).await? {
            self.pause(began, "the controller, which goes on by itself: run this again, or see kubectl flexor doctor", 1).await?;
        }
        Ok("adopted")
    }

    async fn pause(&self, began: Instant, awaited: &str, pauses: u32) -> Result<(), Error> {
        if began.elapsed() > self.flags.timeout {
            return Err(Error::Timeout(awaited.to_owned()));
        }
        tokio::time::sleep(PAUSE * pauses).await;
        Ok(())
    }

    async fn is_attached(&self, volume: &str) -> Result<bool, Error> {
        let all = self.cluster.list::<VolumeAttachment>(None).await?;
        Ok((all.iter())
            .any(|own| own.spec.source.persistent_volume_name.as_deref() == Some(volume)))
    }

    fn records(&self) -> Api<ConfigMap> {
        Api::namespaced(self.cluster.client.clone(), &self.facts.namespace)
    }

    async fn ask_for(&self, wanted: &Replacement) -> Result<(), Error> {
        let (cluster, dry_run) = (self.cluster, self.flags.dry_run.is_set());
        if !dry_run {
            self.take_failure(&wanted.volume.name_any()).await?;
        }
        let parameters = PostParams {
            dry_run,
            ..PostParams::default()
        };
        match cluster
            .call(self.records().create(&parameters, &wanted.to_record()))
            .await
        {
            // Another run has been faster.
            Err(Error::Refused(status)) if status.code == 409 => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Returns the volume's record. One that the controller has given up is deleted.
    async fn take_failure(&self, volume: &str) -> Result<Option<Replacement>, Error> {
        let (records, name) = (self.records(), Replacement::record_name(volume));
        let Some(record) = self.cluster.call(records.get_opt(&name)).await? else {
            return Ok(None);
        };
        let found = Replacement::read(&record);
        if found.as_ref().is_some_and(|own| own.failure.is_some()) {
            let only = DeleteParams::default().preconditions(Preconditions {
                uid: record.uid(),
                resource_version: None,
            });
            self.cluster.call(records.delete_opt(&name, &only)).await?;
        }
        Ok(found)
    }

    async fn is_done(&self, claim: &PersistentVolumeClaim) -> Result<bool, Error> {
        let (cluster, name) = (self.cluster, volume_name(claim));
        if let Some(record) = self.take_failure(name).await? {
            return (record.failure)
                .map_or(Ok(false), |cause| Err(Refusal::Replacement(cause).into()));
        }
        let claim_name = claim.name_any();
        let (volume, now) = tokio::try_join!(
            cluster.get::<PersistentVolume>(None, name),
            cluster.get::<PersistentVolumeClaim>(claim.metadata.namespace.as_deref(), &claim_name)
        )?;
        if plan::csi_driver(&volume) != Some(MOUNT_CSI_DRIVER) {
            return Err(
                Refusal::Replacement("the request was removed: try again".to_owned()).into(),
            );
        }
        // Until the controller has seen the new object with its claim, a deletion of the claim would keep the storage.
        let needs_mark = (volume.annotations().get(PROVISIONED_BY_ANNOTATION))
            .is_some_and(|own| own == FLEX_CSI_DRIVER)
            && volume
                .spec
                .iter()
                .flat_map(|own| &own.csi)
                .any(|csi| csi.volume_handle == name);
        let is_marked = was_seen_with(&volume.metadata, &claim.uid().unwrap_or_default());
        Ok((is_marked || !needs_mark)
            && now
                .status
                .is_some_and(|own| own.phase.as_deref() == Some("Bound")))
    }
}
