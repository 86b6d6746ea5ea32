//! Takes volumes with no attach step through the loss of the controller and of their node.

use super::*;
use crate::{harness::claims::*, ready_made::with_driver};

/// Gives the controller its replicas back when dropped.
struct NoController;

impl NoController {
    fn new() -> Self {
        kubectl("scale -n flexor-system deployment/flexor-controller --replicas 0");
        let own = "labelSelector=app.kubernetes.io/name=flexor-controller";
        becomes(|| api::list("Pod", "flexor-system", own).len(), 0);
        Self
    }
}

impl Drop for NoController {
    fn drop(&mut self) {
        kubectl("scale -n flexor-system deployment/flexor-controller --replicas 2");
    }
}

#[test]
fn pods_start_with_no_controller_and_no_delete_runs_under_a_lost_nodes_mount() {
    let case = with_driver(with_driver(Case::exclusive("unattached"), "local"), "loop");
    let share = json!({"parameters": {"flexor.dev/topology-key": "", "path": format!("/srv/shared/{}", case.name)}});
    let kinds = [
        ("folder", "flexor/local", json!({}), "ReadWriteOnce"),
        ("image", "flexor/loop", json!({}), "ReadWriteOnce"),
        ("share", "flexor/local", share, "ReadWriteMany"),
    ];
    let volumes = kinds.map(|(name, driver, more, mode)| {
        let class = case.class(name, driver, merged(at_once_on(NODE2), more));
        case.request(name, &class, "8Mi", json!({"accessModes": [mode]}));
        claimed(name, name)
    });
    let names = ["folder", "image", "share"].map(|name| case.bound(name));
    let visit = |pod: &Pod| {
        pod.exec("for own in /folder /image /share; do echo >>$own/visits; sync $own/visits $own; done; cat /folder/visits /image/visits /share/visits | wc -l")
    };
    let no_controller = NoController::new();
    let first = case.run("first", NODE2, &volumes);
    assert_eq!(visit(&first), "3");
    first.delete();
    assert_eq!(
        NODE2.list("/var/lib/flexor-loop/attached"),
        Vec::<String>::new()
    );
    let second = case.run("second", NODE2, &volumes);
    assert_eq!(visit(&second), "6");
    assert_eq!(api::list("VolumeAttachment", "", ""), Vec::<Value>::new());
    drop(no_controller);

    lab(&["reboot", "node2"]);
    becomes(|| second.try_exec("true").is_ok(), true);
    assert_eq!(visit(&second), "9");

    lab(&["halt", "node2"]);
    api::delete("Pod", &case.name, "second?gracePeriodSeconds=0");
    api::delete(CLAIM, &case.name, "");
    for name in &names[..2] {
        let phase = || api::get("PersistentVolume", "", name)["status"]["phase"].take();
        becomes(phase, "Released");
    }
    // Once this claim has come and gone, a leader has seen the others go.
    let class = case.class("other", "flexor/local", at_once_on(NODE1));
    case.request("other", &class, "1Mi", json!({}));
    case.delete_claim("other");
    let shared = || NODE1.list(&format!("/srv/shared/{}", case.name));
    assert_eq!(shared(), [&*names[2]]);

    lab(&["boot", "node2"]);
    names.iter().for_each(|name| wait_until_deleted(name));
    let left = NODE2.run("find /var/lib/flexor-loop/ /var/lib/flexor-local/");
    assert!(
        names.iter().all(|name| !left.contains(name)) && shared().is_empty(),
        "{left}"
    );
    becomes(
        || (NODE2.traces(&second.uid), api::list("FlexUse", "", "")),
        (vec![], vec![]),
    );
}
