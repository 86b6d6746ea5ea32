//! Implements `kubectl flexor rollout undo`, which writes an earlier revision into the FlexDriver's spec.

use flexor_api::{FlexDriver, FlexDriverStatus, Revision, revision_object_name};
use k8s_openapi::api::{apps::v1::ControllerRevision, core::v1::ConfigMap};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use super::restore::restore;
use crate::{
    cluster::{Cluster, DryRun},
    error::Error,
    output::{Printer, line, warn},
};

#[derive(clap::Args)]
pub struct Flags {
    /// A revision of the history, or its beginning
    #[arg(long, value_name = "REVISION")]
    to_revision: Option<String>,
    #[command(flatten)]
    dry_run: DryRun,
}

fn choose<'a>(status: &'a FlexDriverStatus, wanted: Option<&str>) -> Result<&'a str, Error> {
    let mut history = status.history.iter().map(|own| &*own.revision);
    let Some(wanted) = wanted else {
        // The fault may then be in a spec that gives no revision yet, or in no revision at all.
        let is_ready = status.conditions.iter().any(|own| own.holds("Ready"));
        if let Some(stable) = status
            .stable_revision
            .as_ref()
            .filter(|_| !is_ready && status.revision == status.stable_revision)
        {
            return Err(Error::CannotUndo(format!(
                "no newer revision is rolling out. To restore the spec of the stable one, pass --to-revision {stable}, or name another from rollout history"
            )));
        }
        return (history.find(|own| Some(*own) != status.revision.as_deref())).ok_or_else(|| {
            Error::CannotUndo("no earlier revision has been stable, so mend the spec".to_owned())
        });
    };
    match Vec::from_iter(history.filter(|own| own.starts_with(wanted)))[..] {
        [only] => Ok(only),
        _ => Err(Error::CannotUndo(format!(
            "{wanted:?} does not name one revision of kubectl flexor rollout history"
        ))),
    }
}

pub async fn run(
    cluster: &Cluster,
    printer: &Printer,
    driver: FlexDriver,
    flags: &Flags,
) -> Result<(), Error> {
    undo(cluster, printer, driver, flags)
        .await
        .map_err(|error| match error {
            Error::Forbidden(cause) => Error::CannotUndo(format!(
                "{cause}. An undo needs more rights than flexor-view gives"
            )),
            other => other,
        })
}

async fn undo(
    cluster: &Cluster,
    printer: &Printer,
    driver: FlexDriver,
    flags: &Flags,
) -> Result<(), Error> {
    let (name, namespace, status) = (
        driver.name_any(),
        cluster.own_namespace().await?,
        driver.status.clone().unwrap_or_default(),
    );
    if status.observed_generation != driver.metadata.generation && flags.to_revision.is_none() {
        return Err(Error::CannotUndo(
            "the controller has not seen the last edit yet: try again, or pass --to-revision"
                .to_owned(),
        ));
    }
    let id = choose(&status, flags.to_revision.as_deref())?;
    let stored: ControllerRevision = cluster
        .get(Some(&namespace), &revision_object_name(&name, id))
        .await?;
    let revision = (stored
        .data
        .and_then(|data| serde_json::from_value::<Revision>(data.0).ok()))
    .filter(|revision| revision.id() == id)
    .ok_or_else(|| {
        Error::CannotUndo(format!(
            "the revision {id} is damaged, or needs a newer plugin"
        ))
    })?;
    let mut maps = vec![];
    for name in std::collections::BTreeSet::from_iter(
        driver
            .spec
            .sources()
            .filter_map(|own| Some(&own.config_map.as_ref()?.name)),
    ) {
        maps.extend(cluster.find::<ConfigMap>(Some(&namespace), name).await?);
    }
    let (spec, dropped) = restore(&driver.spec, &revision, &maps)?;
    let is_dry = flags.dry_run.is_set();
    // The patch has only the fields that change, so it keeps any that this plugin does not know.
    let patch = json!({"metadata": {"uid": driver.uid()}, "spec": difference(&json!(driver.spec), &json!(spec))});
    let parameters = PatchParams {
        dry_run: is_dry,
        field_manager: Some("kubectl-flexor".to_owned()),
        ..Default::default()
    };
    let api = Api::<FlexDriver>::all(cluster.client.clone());
    let changed = cluster
        .call(api.patch(&name, &parameters, &Patch::Merge(patch)))
        .await?;
    for map in dropped {
        warn(&format!(
            "the ConfigMap {map} no longer has the old content, so the spec now holds it as a script. Mend the ConfigMap, and apply the FlexDriver again"
        ));
    }
    if Some(id) != status.stable_revision.as_deref()
        && spec
            .rollout
            .is_some_and(|own| own.paused || own.node_selector.is_some())
    {
        warn(
            "rollout.paused or rollout.nodeSelector holds this revision back, as it does any other",
        );
    }
    let note = if is_dry { " (dry run)" } else { "" };
    printer.print(&changed, || {
        line(&format!(
            "flexdriver.flexor.dev/{name} rolled back to {id}{note}"
        ))
    })
}

/// Returns the JSON merge patch that turns `old` into `new`.
fn difference(old: &Value, new: &Value) -> Value {
    let (Value::Object(old_fields), Value::Object(new_fields)) = (old, new) else {
        return new.clone();
    };
    let changed = (old_fields.keys().chain(new_fields.keys())).filter(|key| old[key] != new[key]);
    changed
        .map(|key| (key.clone(), difference(&old[key], &new[key])))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_the_last_stable_revision_that_is_not_the_newest() {
        let since = "2026-01-01T00:00:00Z";
        let history =
            json!([{"revision": "b1", "since": since}, {"revision": "b0", "since": since}]);
        let with = |newest: &str| FlexDriverStatus {
            revision: Some(newest.to_owned()),
            history: serde_json::from_value(history.clone()).unwrap(),
            ..Default::default()
        };
        assert_eq!(choose(&with("c"), None).unwrap(), "b1");
        assert_eq!(choose(&with("b1"), None).unwrap(), "b0");
        let not_ready = FlexDriverStatus {
            stable_revision: Some("b1".to_owned()),
            ..with("b1")
        };
        assert!(
            choose(&not_ready, None)
                .unwrap_err()
                .to_string()
                .contains("--to-revision b1")
        );
        assert_eq!(choose(&with("c"), Some("b0")).unwrap(), "b0");
        assert!(
            choose(&with("c"), Some("b")).is_err()
                && choose(&FlexDriverStatus::default(), None).is_err()
        );
    }

    #[test]
    fn a_patch_removes_what_the_earlier_spec_lacks() {
        let (old, new) = (
            json!({"a": {"x": 1, "y": 2}, "b": [1], "c": 3}),
            json!({"a": {"y": 2, "z": 3}, "c": 3}),
        );
        assert_eq!(
            difference(&old, &new),
            json!({"a": {"x": null, "z": 3}, "b": null})
        );
    }
}
