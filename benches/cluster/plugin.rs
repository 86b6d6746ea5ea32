//! Times the plugin's commands, from their start to their end, with few claims and with ten times as many.

use std::time::Instant;

use crate::{
    harness::{claims::*, drivers::claimed, plugin::with_plugin, *},
    local::install_drivers,
    row,
};

pub fn run() {
    for count in [10, 100] {
        let case = Case::exclusive("plugin");
        install_drivers();
        let time = |command: &str| {
            let (began, outcome) = (
                Instant::now(),
                with_plugin(&format!("flexor {command} -n {}", case.name)),
            );
            // Earlier parts leave classes whose drivers they have deleted.
            assert!(outcome.code == 0 || command == "doctor", "{outcome:?}");
            row(
                format!("`{command}`, with {count} claims"),
                format!("{:.2?}", began.elapsed()),
            );
        };
        let names = Vec::from_iter((0..count).map(|number| format!("c{number}")));
        for name in &names {
            case.local_path_claim(name, "hostPath", &format!("/srv/node/{}/{name}", case.name));
        }
        time("adopt --all");
        let pod = case.run(
            "user",
            NODE1,
            &Vec::from_iter(names.iter().map(|name| claimed(name, name))),
        );
        [
            "claims",
            "volumes",
            "logs user",
            "doctor",
            "rollout status flexor-local",
        ]
        .into_iter()
        .for_each(time);
        pod.delete();
        [
            "evacuate node1 --dry-run",
            "move c0 --to node2",
            "evacuate node1",
        ]
        .into_iter()
        .for_each(time);
        kubectl("uncordon node1");
        let kept = case.bound("c0");
        kubectl(&format!(
            "annotate pv {kept} flexor.dev/keep-deleted-seconds=3600"
        ));
        case.delete(CLAIM, "c0");
        becomes(
            || case.get("PersistentVolume", &kept)["status"]["phase"].take(),
            "Released",
        );
        time("undelete pvc/c0");
        kubectl(&format!(
            "annotate pv {kept} flexor.dev/keep-deleted-seconds-"
        ));
        api::delete(CLAIM, &case.name, "");
        becomes(|| case.volumes().len(), 0);
    }
}
