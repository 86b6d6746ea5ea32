//! Tests the plugin's commands for claims: `claims`, `undelete`, and `logs` for a claim or a workload.

use crate::{
    harness::{claims::*, drivers::claimed, plugin::with_plugin, *},
    ready_made::with_driver,
};

#[test]
fn a_deleted_claim_is_listed_and_comes_back_with_its_data() {
    let case = with_driver(Case::new("undelete"), "local");
    let (viewer, parameters) = (
        case.viewer(),
        json!({"flexor.dev/keep-deleted-seconds": "3600"}),
    );
    let class = case.class(
        "kept",
        "flexor/local",
        merged(at_once_on(NODE1), json!({"parameters": parameters})),
    );
    let undelete =
        |arguments: &str| with_plugin(&format!("flexor undelete {arguments} -n {}", case.name));
    let lists = |part: &str| {
        until(
            || viewer("claims -o wide").expect(0),
            |table| table.contains(part),
        )
    };
    let create = || {
        case.request("data", &class, "1Mi", json!({}));
        let volume = case.bound("data");
        let mark = || {
            api::get("PersistentVolume", "", &volume)["metadata"]["annotations"]["flexor.dev/seen-with-claim"].take()
        };
        until(mark, Value::is_string);
        volume
    };
    let first = create();
    let table = lists(&format!(
        "data flexor/local node1 1Mi <none> Unused {first} /"
    ));
    NODE1.run(&format!(
        "echo precious >{}/file",
        table.rsplit(' ').next().unwrap()
    ));
    assert_has(
        &undelete("pvc/data").stderr,
        "no volume of Flexor's is kept",
    );
    case.delete(CLAIM, "data");
    lists("1Mi <none> Kept until 2");

    // A StatefulSet would make a new claim of the same name.
    let second = create();
    assert_has(
        &undelete("pvc/data").stderr,
        "/data exists, and may have data of its own",
    );
    case.delete(CLAIM, "data");
    until(
        || undelete("pvc/data --dry-run").stderr,
        |error| error.contains("name one of pv/"),
    );
    assert_has(
        &undelete(&format!("pv/{first} --dry-run")).expect(0),
        "(dry run)",
    );
    assert_has(
        &viewer(&format!("undelete pv/{first}")).stderr,
        "To undelete, you need",
    );
    assert_eq!(case.get(CLAIM, "data"), Value::Null);
    for name in [&*format!("pv/{first}"), "pvc/data"] {
        assert_has(
            &undelete(name).expect(0),
            &format!("bound to {first} again"),
        );
    }

    let (labels, volumes) = (json!({"app": "web"}), [claimed("data", "data")]);
    let spec = json!({"containers": [case.container(&volumes)], "volumes": volumes, "terminationGracePeriodSeconds": 1});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    case.create(
        "Deployment",
        "web",
        json!({"spec": {"selector": {"matchLabels": labels}, "template": template}}),
    );
    let read = format!("exec -n {} deploy/web -- cat /data/file", case.name);
    becomes(|| with_plugin(&read).stdout, "precious\n");
    lists("data flexor/local node1 1Mi 4.0Ki (0%) Ready");
    for subject in ["pvc/data", "deploy/web", "deployment.apps/web data"] {
        assert_has(
            &viewer(&format!("logs {subject}")).expect(0),
            &format!("==> {first} (flexor/local"),
        );
    }
    assert_has(&viewer("logs sts/web").stderr, "no pod in the namespace");
    assert_has(&viewer("claims --node node2").stderr, "No claims found");
    assert_has(&viewer("claims --node absent").stderr, "was not found");
    case.delete("Deployment", "web");
    case.delete(CLAIM, "data");
    for volume in [first, second] {
        kubectl(&format!(
            "annotate --overwrite pv {volume} flexor.dev/keep-deleted-seconds=0"
        ));
        wait_until_deleted(&volume);
    }
}

#[test]
fn a_claim_whose_delete_has_begun_does_not_come_back() {
    let case = Case::new("too-late");
    let driver = case.folder_driver("store");
    case.request(
        "data",
        &case.class(
            "now",
            &driver.name,
            merged(
                at_once_on(NODE1),
                json!({"parameters": {"flexor.dev/keep-deleted-seconds": "1"}}),
            ),
        ),
        "1Mi",
        json!({}),
    );
    let volume = case.bound("data");
    std::fs::write(driver.home("hold"), "").unwrap();
    case.delete(CLAIM, "data");
    until(|| driver.read("calls"), |calls| calls.contains("delete"));
    kubectl(&format!(
        "annotate --overwrite pv {volume} flexor.dev/keep-deleted-seconds=3600"
    ));
    let outcome = with_plugin(&format!("flexor undelete data -n {}", case.name));
    assert_has(&outcome.stderr, "its delete may have begun");
    assert_eq!(case.get(CLAIM, "data"), Value::Null);
    std::fs::remove_file(driver.home("hold")).unwrap();
    wait_until_deleted(&volume);
}
