//! Kills the agent and the leader while they provision, and runs the README's driver as it is written.

use super::{fail_points::at_every_step, *};
use crate::harness::claims::*;

#[test]
fn nothing_leaks_when_the_agent_is_killed_at_any_step() {
    let case = Case::exclusive("tasks");
    let driver = case.folder_driver("folders");
    let class = case.class("now", &driver.name, at_once_on(NODE1));
    let steps = at_every_step(|steps| {
        let name = steps.to_string();
        case.request(&name, &class, "1Mi", json!({}));
        assert_eq!([case.bound(&name)], *driver.stored());
        case.delete_claim(&name);
        assert!(driver.stored().is_empty());
    });
    assert_eq!(steps, "task, provision, task, delete");

    // A command that outlives its agent is not overlapped, though its claim has gone meanwhile.
    std::fs::write(driver.home("calls"), "").unwrap();
    std::fs::write(driver.home("hold"), "").unwrap();
    case.request("orphan", &class, "1Mi", json!({}));
    becomes(|| driver.sequence(), "provision");
    NODE1.crash_agent();
    case.delete(CLAIM, "orphan");
    let (node, pid) = controller_process(&leader());
    node.run(&format!("kill -KILL {pid}"));
    assert_eq!(driver.sequence(), "provision");
    std::fs::remove_file(driver.home("hold")).unwrap();
    becomes(
        || (driver.sequence(), driver.stored(), case.volumes()),
        ("provision provision delete".to_owned(), vec![], vec![]),
    );
}

#[test]
fn the_readmes_driver_gives_a_statefulset_its_storage() {
    let case = Case::exclusive("readme");
    let (snapshots, schedulable) = (
        case.snapshots(),
        super::moves::Schedulable::for_evacuation(),
    );
    // Both pods begin on the node that the README evacuates.
    kubectl("taint node node2 test=readme:PreferNoSchedule");
    case.shell().run_console("README.md");
    drop((snapshots, schedulable));
    kubectl("delete volumesnapshotclass beside-source");
    let log = || {
        try_lab(&[
            "kubectl",
            "exec",
            "-n",
            &case.name,
            "web-1",
            "--",
            "cat",
            "/data/log",
        ])
    };
    becomes(log, Ok("web-1 started\nweb-1 started".to_owned()));
    let folders = || NODES.map(|node| node.list("/srv/scratch")).concat().len();
    becomes(folders, 2);
    case.delete("StatefulSet", "web");
    api::delete(CLAIM, &case.name, "");
    becomes(|| (folders(), case.volumes()), (0, vec![]));
    let remove = "kubectl delete -f docs/examples/scratch.yaml";
    case.shell().run(remove).unwrap();
}
