//! Tests that a claim's access modes decide who may write, in whatever order they are listed.

use crate::harness::{drivers::*, *};

/// Branches for a driver that attaches to any number of nodes, so that only Flexor prevents
/// conflicting attachments.
const MULTI_ATTACH: &str = r#"attach|waitforattach|detach) ok ;; isattached) unsupported ;;
    mountdevice) try mount --bind "$home/data" "$2"; ok ;;"#;

fn claim(case: &Case, name: &str, driver: &Driver, offered: &[&str], asked: &[&str]) -> String {
    let attributes = json!({"flexor.dev/driver": driver.name});
    case.claim_as(
        name,
        attributes,
        "1Gi",
        json!({"accessModes": offered}),
        json!({"accessModes": asked}),
    )
}

/// Returns each `attach` and `detach` call so far, in a form such as `attach node1 ro`.
fn attachments(driver: &Driver) -> Vec<String> {
    let describe = |call: Vec<String>| match &*call[1] {
        "attach" => {
            let options: Value = serde_json::from_str(&call[2]).unwrap();
            Some(format!(
                "attach {} {}",
                call[3],
                text(&options["kubernetes.io/readwrite"])
            ))
        }
        "detach" => Some(format!("detach {}", call[3])),
        _ => None,
    };
    driver.calls().into_iter().filter_map(describe).collect()
}

#[test]
fn the_order_of_the_modes_means_nothing() {
    let case = Case::new("modes");
    let drivers = [
        case.install("disk", MULTI_ATTACH, DISK),
        case.install("share", "", BIND),
    ];
    let mut volumes = vec![];
    for (n, driver) in drivers.iter().enumerate() {
        for (name, offered, asked) in [
            (
                format!("writer{n}"),
                ["ReadOnlyMany", "ReadWriteOnce"],
                "ReadWriteOnce",
            ),
            (
                format!("reader{n}"),
                ["ReadWriteOnce", "ReadOnlyMany"],
                "ReadOnlyMany",
            ),
        ] {
            volumes.push(claimed(
                &name,
                &claim(&case, &name, driver, &offered, &[asked]),
            ));
        }
    }
    let pod = case.run("user", NODE1, &volumes);
    let writable = "for volume in /reader? /writer?; do touch $volume/file 2>/dev/null && echo $volume; done; :";
    assert_eq!(pod.exec(writable), "/writer0\n/writer1");
    pod.delete();
}

#[test]
fn a_volume_has_many_readers_or_one_writer() {
    let case = Case::new("readers");
    let driver = case.install("disk", MULTI_ATTACH, DISK);
    let both = ["ReadWriteOnce", "ReadOnlyMany"];
    let claim = claim(&case, "pv", &driver, &both, &both);
    let reading = [claimed_read_only("data", &claim)];
    let [first_reader, second_reader] = NODES.map(|node| case.run(node.name, node, &reading));
    let writer = case.launch("writer", NODE1, &[claimed("data", &claim)], json!({}));
    writer.event("attached read-only");
    [first_reader, second_reader]
        .into_iter()
        .for_each(Pod::delete);
    let writer = writer.running();
    writer.exec("echo written >/data/file");

    let late = case.launch("late", NODE2, &reading, json!({}));
    late.event("attached to node1 for writing");
    writer.delete();
    late.running().shows("/data/file", "written");
    let mut calls = attachments(&driver);
    calls[2..4].sort();
    assert_eq!(
        calls.join(", "),
        "attach node1 ro, attach node2 ro, detach node1, detach node2, attach node1 rw, detach node1, attach node2 ro"
    );
}
