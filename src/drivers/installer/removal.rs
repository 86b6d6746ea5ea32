//! Removes a driver, or its old revisions, from the node once nothing needs them.

use std::collections::BTreeSet;

use flexor_api::{DriverName, Problem, Revision};

use super::{
    context::Context,
    repair::{parts, publish},
};
use crate::{
    drivers::{plugin_folder::PluginError, roots::Roots},
    host::{HostError, files},
    state::{
        installation,
        shim::{CONFIG_FILE, Pin},
    },
};

const MAX_NAMED_PODS: usize = 5;

/// Removes the driver from the node. If the removal has to wait, returns the reason.
pub fn remove(
    cx: &Context,
    driver: &DriverName,
    retain: bool,
) -> Result<Option<Problem>, PluginError> {
    // The kubelet cannot be left with a driver that only Flexor can run.
    let installed = installation::load(&cx.layout, driver)
        .and_then(|installed| cx.store.load(&installed.revision));
    let retain = retain && !installed.as_ref().is_some_and(Revision::needs_flexor);
    let mut users = cx
        .users
        .uses_of(driver)
        .into_iter()
        .map(|(_, pod)| pod)
        .collect::<Vec<_>>();
    if !retain && !cx.plugin_folder.own_files(driver)?.is_empty() {
        users.extend(cx.plugin_folder.native_users(driver)?);
    }
    if !users.is_empty() {
        return Ok(Some(Problem::new("InUse", describe_users(cx, users))));
    }
    if retain {
        replace_shim(cx, driver, installed)?;
        cx.plugin_folder.disown(driver)?;
    } else if !cx.plugin_folder.withdraw(driver)? {
        return Ok(Some(Problem::new(
            "InUse",
            "a native volume has just begun to use it",
        )));
    }
    prune(cx, driver, BTreeSet::new(), &[])?;
    // This fails only if the driver has left a mount in its /run, which ends with the boot in any case.
    let _ = files::remove_foreign_tree(&cx.layout.run_of_root(driver));
    let written = cx.store.written_by(driver);
    if written.exists() {
        let kept = cx.layout.leftovers_of(&written);
        files::move_to(&written, &kept)?;
        tracing::warn!(%driver, ?kept, "the files that a driver wrote beside itself are kept");
    }
    Ok(installation::save(&cx.layout, driver, None).map(|()| None)?)
}

/// Replaces the shim with the driver's real files, because a shim cannot work once the revision has
/// left the store.
fn replace_shim(
    cx: &Context,
    driver: &DriverName,
    revision: Option<Revision>,
) -> Result<(), PluginError> {
    let has_shim = cx
        .plugin_folder
        .own_files(driver)?
        .iter()
        .any(|name| name == CONFIG_FILE);
    let Some(plain) = revision
        .filter(|_| has_shim)
        .and_then(|revision| parts(cx, &revision))
    else {
        return Ok(());
    };
    match publish(cx, driver, plain, None) {
        // The file in the plugin folder belongs to another installer and is not a shim.
        Err(PluginError::Conflict(_) | PluginError::Overwritten(_)) => {
            Ok(cx.plugin_folder.remove(driver, CONFIG_FILE)?)
        }
        outcome => outcome,
    }
}

fn describe_users(cx: &Context, users: Vec<Option<String>>) -> String {
    let name = |uid: String| {
        cx.pods
            .id_of(&uid)
            .map_or(uid, |pod| format!("{}/{}", pod.namespace, pod.name))
    };
    let pods: Vec<String> = users
        .into_iter()
        .flatten()
        .map(name)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    match pods.len() {
        0 => "a device of one of its volumes is still mounted".to_owned(),
        count if count <= MAX_NAMED_PODS => {
            format!("volumes of these pods use it: {}", pods.join(", "))
        }
        count => format!(
            "volumes of {count} pods use it, among them {}",
            pods[..MAX_NAMED_PODS].join(", ")
        ),
    }
}

/// Removes the driver's revisions, except those in `keep`. Those in `for_rollback` lose only their
/// roots, which are large. Returns whether anything had to stay because volumes still use it.
pub fn prune(
    cx: &Context,
    driver: &DriverName,
    keep: BTreeSet<&String>,
    for_rollback: &[String],
) -> Result<bool, HostError> {
    cx.store.gather_written(driver)?;
    // `None` if a volume has lost its record, and so may use any revision.
    let in_use: Option<BTreeSet<String>> = cx
        .users
        .uses_of(driver)
        .into_iter()
        .map(|(used, _)| Some(used.pinned?.revision))
        .collect();
    // If `keep` is empty, the driver is being removed. No shim is left to need a pin, so all pins
    // are released.
    let pinned = Pin::revisions(&cx.layout, driver, keep.is_empty())?;
    let (roots, mut is_held) = (Roots(&cx.layout), false);
    for (id, _) in cx
        .store
        .revisions()?
        .into_iter()
        .filter(|(id, owner)| owner == driver && !keep.contains(id))
    {
        let is_for_rollback = for_rollback.contains(&id);
        match pinned.contains(&id) || in_use.as_ref().is_none_or(|in_use| in_use.contains(&id)) {
            true => is_held |= !is_for_rollback || roots.link_of(&id).exists(),
            false if is_for_rollback => roots.unlink(&id)?,
            false => cx.store.remove(&id)?,
        }
    }
    Ok(!roots.remove_unused()? || is_held)
}
