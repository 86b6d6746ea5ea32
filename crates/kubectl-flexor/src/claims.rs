//! Implements `kubectl flexor claims`.

use std::collections::{BTreeMap, BTreeSet};

use flexor_api::{
    Amount, DRIVER_ATTRIBUTE, FlexQuerySpec, MovePhase, MoveState, Transfer, VolumeType, show_bytes,
};
use k8s_openapi::{
    api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim},
    jiff::Timestamp,
};
use kube::ResourceExt;
use serde::Serialize;
use serde_json::json;

use crate::{
    ask::{Volume, ask, nodes_with_agents},
    cluster::{Cluster, not_found},
    error::Error,
    moves::{show_transfer, transfers},
    output::Printer,
    storage::{
        Homes, LOCAL_DRIVER, SELECTED_NODE, Storage, attributes, claim_key, image_folder,
        is_released, kept_until, local_folder, size_of,
    },
};

/// The state of a Bound claim that no pod has mounted.
const UNUSED: &str = "Unused";

#[derive(clap::Args)]
pub struct Flags {
    /// List the claims of every namespace
    #[arg(long, short = 'A')]
    all_namespaces: bool,
    /// Only those that are stored or mounted on these nodes
    #[arg(long, value_delimiter = ',')]
    node: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Claim {
    namespace: String,
    name: String,
    driver: String,
    /// The node that has its data, or else those that have it mounted.
    nodes: BTreeSet<String>,
    size: String,
    used_bytes: Option<u64>,
    state: String,
    volume: String,
    place: String,
    #[serde(rename = "move", skip_serializing_if = "Option::is_none")]
    moving: Option<MoveState>,
    #[serde(skip_serializing_if = "Option::is_none")]
    transfer: Option<Transfer>,
}

pub async fn run(cluster: &Cluster, printer: &Printer, flags: &Flags) -> Result<(), Error> {
    let namespace = (!flags.all_namespaces).then_some(&*cluster.namespace);
    let (storage, claims, nodes, mut agents) = tokio::try_join!(
        Storage::read(cluster),
        cluster.list(namespace),
        cluster.list::<Node>(None),
        nodes_with_agents(cluster)
    )?;
    let mut all = describe(&storage, &claims, &Homes::of(&nodes));
    all.retain(|claim| namespace.is_none_or(|own| own == claim.namespace));
    if all.iter().any(|claim| claim.moving.is_some()) {
        let mut found = transfers(cluster).await?;
        all.iter_mut()
            .for_each(|claim| claim.transfer = found.remove(&claim.volume));
    }
    // A deleted Node may still have claims.
    let is_known = |name: &&String| {
        nodes.iter().any(|node| node.name_any() == **name)
            || all.iter().any(|claim| claim.nodes.contains(*name))
    };
    if let Some(unknown) = flags.node.iter().find(|name| !is_known(name)) {
        return Err(not_found("Node", None, unknown));
    }
    let is_wanted = |node: &String| flags.node.is_empty() || flags.node.contains(node);
    let is_anywhere = all
        .iter()
        .any(|claim| claim.nodes.is_empty() && !claim.volume.is_empty());
    let homes = BTreeSet::from_iter(all.iter().flat_map(|claim| &claim.nodes));
    agents.retain(|agent| {
        is_wanted(&agent.name_any()) && (is_anywhere || homes.contains(&agent.name_any()))
    });
    let query = FlexQuerySpec {
        namespace: namespace.map(str::to_owned),
        ..FlexQuerySpec::default()
    };
    let answers = ask(cluster, &agents, query).await?;
    add_mounts(&mut all, &answers.items, &answers.unanswered);
    all.retain(|claim| flags.node.is_empty() || claim.nodes.iter().any(is_wanted));
    printer.print(
        &json!({"items": all, "unanswered": answers.unanswered}),
        || {
            match (all.is_empty(), namespace) {
                (true, None) => eprintln!("No claims found."),
                (true, Some(own)) => eprintln!("No claims found in the namespace {own}."),
                (false, _) => print_table(printer, &all, flags.all_namespaces)?,
            }
            Ok(())
        },
    )?;
    answers.check_complete()
}

/// Returns the claims that have or wait for a volume of Flexor's, and the deleted ones whose volume is still there.
fn describe(storage: &Storage, claims: &[PersistentVolumeClaim], homes: &Homes) -> Vec<Claim> {
    let volumes = BTreeMap::from_iter(storage.volumes.iter().map(|own| (own.name_any(), own)));
    let drivers = BTreeMap::from_iter(storage.classes.iter().map(|class| {
        let driver = class
            .parameters
            .as_ref()
            .and_then(|all| all.get(DRIVER_ATTRIBUTE));
        (class.name_any(), driver.map_or("", |name| name.trim()))
    }));
    let live = claims.iter().filter_map(|claim| {
        let (spec, status) = (
            claim.spec.as_ref()?,
            claim.status.clone().unwrap_or_default(),
        );
        let found = match spec.volume_name.as_ref().filter(|name| !name.is_empty()) {
            Some(name) => of_volume(volumes.get(name)?, homes),
            None => Claim {
                driver: (*drivers.get(spec.storage_class_name.as_ref()?)?).to_owned(),
                nodes: claim
                    .annotations()
                    .get(SELECTED_NODE)
                    .into_iter()
                    .cloned()
                    .collect(),
                size: spec
                    .resources
                    .as_ref()?
                    .requests
                    .as_ref()?
                    .get("storage")?
                    .0
                    .clone(),
                ..Claim::default()
            },
        };
        let state = match status.phase.as_deref() {
            _ if claim.metadata.deletion_timestamp.is_some() => "Terminating",
            Some("Bound") => UNUSED,
            other => other.unwrap_or("Pending"),
        };
        Some(Claim {
            namespace: claim.namespace()?,
            name: claim.name_any(),
            state: state.to_owned(),
            ..found
        })
    });
    let deleted = storage
        .volumes
        .iter()
        .filter(|own| is_released(own))
        .filter_map(|volume| {
            let (namespace, name) = claim_key(volume)?;
            let state = match kept_until(volume)
                .filter(|end| (Timestamp::now()..Timestamp::MAX).contains(end))
            {
                Some(end) => format!("Kept until {end}"),
                None => "Released".to_owned(),
            };
            Some(Claim {
                namespace: namespace.to_owned(),
                name: name.to_owned(),
                state,
                ..of_volume(volume, homes)
            })
        });
    let mut all = Vec::from_iter(live.chain(deleted));
    all.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    all
}

fn of_volume(volume: &PersistentVolume, homes: &Homes) -> Claim {
    let mut options = attributes(volume);
    let driver = options.remove(DRIVER_ATTRIBUTE).unwrap_or_default();
    Claim {
        place: place(driver.trim(), &options, &volume.name_any()),
        driver: driver.trim().to_owned(),
        nodes: homes.node_of(volume).into_iter().collect(),
        size: size_of(volume).to_owned(),
        volume: volume.name_any(),
        moving: MoveState::of(&volume.metadata),
        ..Claim::default()
    }
}

/// Says where a ready-made driver keeps the data. For any other, the options are all that Flexor knows.
fn place(driver: &str, options: &BTreeMap<String, String>, volume: &str) -> String {
    let option = |key: &str| options.get(key).map_or("", String::as_str);
    let inside = |top: &str| {
        let parts = [option("subDir"), option("folder")].map(|part| part.trim_matches('/'));
        let mut parts = parts.into_iter().filter(|part| !part.is_empty()).peekable();
        let top = if parts.peek().is_some() {
            top.trim_end_matches('/')
        } else {
            top
        };
        parts.fold(top.to_owned(), |path, part| format!("{path}/{part}"))
    };
    match driver {
        LOCAL_DRIVER => local_folder(options, volume),
        "flexor/loop" if option("provisioned") == "true" => {
            format!("{}/_claims/{volume}.img", image_folder(options))
        }
        "flexor/lvm" => format!("/dev/{}/{volume}", option("volumeGroup")),
        "flexor/nfs" => inside(&format!("{}:{}", option("server"), option("share"))),
        "flexor/smb" => inside(option("source")),
        "flexor/rclone" => inside(option("remote")),
        _ => Vec::from_iter(options.iter().map(|(key, value)| format!("{key}={value}"))).join(","),
    }
}

fn add_mounts(claims: &mut [Claim], mounts: &[Volume], unanswered: &BTreeMap<String, String>) {
    let mut by_volume = BTreeMap::<_, Vec<_>>::new();
    for mount in mounts
        .iter()
        .filter(|own| own.report.kind == VolumeType::Flex)
    {
        let report = &mount.report;
        by_volume
            .entry((
                &*report.namespace,
                &*report.volume,
                report.driver.as_deref(),
            ))
            .or_default()
            .push(mount);
    }
    for claim in claims {
        let own = by_volume
            .get(&(&*claim.namespace, &*claim.volume, Some(&*claim.driver)))
            .cloned()
            .unwrap_or_default();
        let may_be_mounted = match claim.nodes.first() {
            Some(home) => unanswered.contains_key(home),
            None => !unanswered.is_empty(),
        };
        if claim.nodes.is_empty() {
            claim
                .nodes
                .extend(own.iter().map(|mount| mount.node.clone()));
        }
        claim.used_bytes = own.iter().filter_map(|mount| mount.report.used_bytes).max();
        match own.iter().max_by_key(|mount| mount.report.unhealthy) {
            _ if claim.state != UNUSED => {}
            Some(worst) => claim.state = format!("{:?}", worst.report.state),
            None if may_be_mounted => claim.state = "Unknown".to_owned(),
            None => {}
        }
    }
}

/// Writes the use, with its share of the size.
fn usage(claim: &Claim) -> String {
    let Some(bytes) = claim.used_bytes else {
        return String::new();
    };
    let share = Amount::parse_size(&claim.size)
        .map(|size| format!(" ({:.0}%)", 100.0 * bytes as f64 / size.max(1) as f64));
    show_bytes(bytes) + &share.unwrap_or_default()
}

fn show_move(claim: &Claim) -> String {
    let Some(MoveState {
        phase, from, to, ..
    }) = &claim.moving
    else {
        return String::new();
    };
    let progress = claim
        .transfer
        .filter(|_| *phase == MovePhase::Copying)
        .map(|own| format!(", {}", show_transfer(own)));
    format!("{from} to {to}: {phase:?}{}", progress.unwrap_or_default())
}

fn print_table(printer: &Printer, claims: &[Claim], with_namespace: bool) -> Result<(), Error> {
    let is_wide = printer.is_wide();
    let columns = [
        ("NAMESPACE", with_namespace),
        ("NAME", true),
        ("DRIVER", true),
        ("NODE", true),
        ("SIZE", true),
        ("USED", true),
        ("STATE", true),
        ("MOVE", claims.iter().any(|own| own.moving.is_some())),
        ("VOLUME", is_wide),
        ("PLACE", is_wide),
    ];
    let row = |claim: &Claim| {
        let mut nodes = Vec::from_iter(claim.nodes.iter().cloned());
        if !is_wide && nodes.len() > 3 {
            nodes = vec![format!("{} nodes", nodes.len())];
        }
        [
            &claim.namespace,
            &claim.name,
            &claim.driver,
            &nodes.join(","),
            &claim.size,
            &usage(claim),
            &claim.state,
            &show_move(claim),
            &claim.volume,
            &claim.place,
        ]
        .map(String::clone)
    };
    printer.table_of(columns, claims.iter().map(row))
}

#[cfg(test)]
mod tests {
    use flexor_api::{VolumeReport, VolumeState};
    use serde_json::from_value;

    use super::*;

    #[test]
    fn a_claim_shows_its_worst_mount_and_is_not_called_unused_on_a_silent_node() {
        let claim = |volume: &str, home: Option<&str>| Claim {
            driver: "a/b".to_owned(),
            volume: volume.to_owned(),
            nodes: home.into_iter().map(str::to_owned).collect(),
            size: "4Mi".to_owned(),
            state: UNUSED.to_owned(),
            ..Claim::default()
        };
        let mount = |node: &str, state, used_bytes| Volume {
            node: node.to_owned(),
            report: VolumeReport {
                volume: "shared".to_owned(),
                driver: Some("a/b".to_owned()),
                unhealthy: state != VolumeState::Ready,
                state,
                used_bytes,
                ..VolumeReport::default()
            },
        };
        let mut claims = [
            claim("shared", None),
            claim("idle", Some("one")),
            claim("away", Some("silent")),
        ];
        let mounts = [
            mount("one", VolumeState::Broken, None),
            mount("two", VolumeState::Ready, Some(3 << 19)),
        ];
        add_mounts(
            &mut claims,
            &mounts,
            &[("silent".to_owned(), String::new())].into(),
        );
        assert_eq!(
            claims.each_ref().map(|own| &*own.state),
            ["Broken", UNUSED, "Unknown"]
        );
        assert_eq!(
            (claims[0].nodes.len(), &*usage(&claims[0])),
            (2, "1.5Mi (38%)")
        );
    }

    #[test]
    fn a_place_is_one_path_however_its_parts_were_written() {
        for (driver, options, expected) in [
            (
                "flexor/nfs",
                json!({"server": "a", "share": "/", "subDir": "/b/", "folder": "v"}),
                "a:/b/v",
            ),
            ("flexor/nfs", json!({"server": "a", "share": "/"}), "a:/"),
            ("flexor/local", json!({"path": "/mnt/"}), "/mnt/v"),
            ("a/b", json!({"id": "1", "pool": "x"}), "id=1,pool=x"),
        ] {
            assert_eq!(place(driver, &from_value(options).unwrap(), "v"), expected);
        }
    }
}
