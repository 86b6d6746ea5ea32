//! Tests what `kubectl flexor` says of a whole cluster, and of a node that does not answer.

use super::{installs::reinstall, *};
use crate::harness::plugin::with_plugin;

#[test]
fn doctor_names_each_planted_fault_and_a_silent_node_is_named() {
    let case = Case::exclusive("doctor");
    let flexor = case.viewer();
    // Earlier tests leave classes and volumes whose drivers they have deleted.
    let report = || flexor("doctor -o wide").stdout;
    let checks = ["install", "versions", "nodes", "policies"];
    until(report, |text| {
        checks
            .iter()
            .all(|check| text.contains(&format!("OK       {check}")))
    });

    let class = case.class("orphan", "example/absent", json!({}));
    let broken = case.declare_commands(
        "broken",
        json!({"mount": "true", "probe": "false"}),
        json!({}),
    );
    broken.reports("ProbeFailed");
    let [unused, used] = ["unused", "used"].map(|name| {
        let more = json!({"requires": [format!("absent-{name}")]});
        case.declare_commands(name, json!({"mount": "true"}), more)
    });
    case.class("used", &used.name, json!({}));
    unused.reports("RequiredCommandMissing");
    used.reports("RequiredCommandMissing");
    kubectl("delete validatingadmissionpolicybinding flexor-agent-confinement");
    kubectl("delete csidriver projected.flexor.dev");
    let text = flexor("doctor -o wide").expect(1);
    reinstall();
    for part in [
        "Error install: csidriver/projected.flexor.dev\nIt is missing, so its volumes cannot be mounted\nRemedy: Apply",
        "Error policies: validatingadmissionpolicy/flexor-agent-confinement",
        &format!("Error drivers: flexdriver/{}\nProbeFailed", broken.resource),
        &format!("Warning drivers: flexdriver/{}\nRequired", unused.resource),
        &format!("Error drivers: flexdriver/{}\nRequired", used.resource),
        &format!("storageclass/{class}\nIt names the driver example/absent"),
    ] {
        assert_has(&text, part);
    }

    let pod = case.run("user", NODE2, &crate::live::app_and_db(&case, json!({})));
    NODE1.break_agent();
    let partial = with_plugin("flexor volumes -A --answer-timeout 10s");
    NODE1.replace_agent();
    assert_has(
        &partial.expect(1),
        &format!("{} user config Live", case.name),
    );
    assert_has(&partial.stderr, "Warning: node node1: its agent");
    becomes(|| kubectl("get flexqueries,flexanswers -o name"), "");
    pod.delete();
}
