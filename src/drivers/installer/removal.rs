//! Removes a driver, or its old revisions, from the node once nothing needs them.

use std::collections::BTreeSet;

use flexor_api::{DriverName, Problem};

use super::{
    context::Context,
    repair::{parts, publish},
};
use crate::{
    drivers::plugin_folder::PluginError,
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
        replace_shim(cx, driver)?;
        cx.plugin_folder.disown(driver)?;
    } else if !cx.plugin_folder.withdraw(driver)? {
        return Ok(Some(Problem::new(
            "InUse",
            "a native volume has just begun to use it",
        )));
    }
    prune(cx, driver, BTreeSet::new())?;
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
fn replace_shim(cx: &Context, driver: &DriverName) -> Result<(), PluginError> {
    if cx
        .plugin_folder
        .own_files(driver)?
        .iter()
        .any(|name| name == CONFIG_FILE)
    {
        let revision = installation::load(&cx.layout, driver)
            .and_then(|installed| cx.store.load(&installed.revision));
        if let Some(plain) = revision.and_then(|revision| parts(cx, &revision)) {
            match publish(cx, driver, plain, None) {
                // The file in the plugin folder belongs to another installer and is not a shim.
                Err(PluginError::Conflict(_) | PluginError::Overwritten(_)) => {
                    cx.plugin_folder.remove(driver, CONFIG_FILE)?
                }
                outcome => outcome?,
            }
        }
    }
    Ok(())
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

/// Removes the driver's revisions, except those in `keep`. Returns whether any other revision had
/// to stay because volumes still use it.
pub fn prune(
    cx: &Context,
    driver: &DriverName,
    keep: BTreeSet<&String>,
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
    let state = &cx.layout.state;
    let pinned = Pin::revisions(state, driver, keep.is_empty())?;
    let mut is_held = false;
    for (id, _) in cx
        .store
        .revisions()?
        .into_iter()
        .filter(|(id, owner)| owner == driver && !keep.contains(id))
    {
        match pinned.contains(&id) || in_use.as_ref().is_none_or(|in_use| in_use.contains(&id)) {
            true => is_held = true,
            false => cx.store.remove(&id)?,
        }
    }
    Ok(is_held)
}
