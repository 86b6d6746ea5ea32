//! Tests the agent when the API server goes silent or is unreachable. `src/tests/api_faults.rs` has its errors.

use super::*;
use crate::{csi, harness::detour::ApiProxy};

/// Returns a live volume with an optional source. If the agent mistook an API error for a deletion,
/// the files would be removed.
fn optional_sources(case: &Case) -> [Value; 2] {
    case.config_map("app", json!({"color": "red"}));
    live(
        "config",
        "configMap",
        json!({"name": "app", "optional": true}),
        json!({}),
    )
}

#[test]
fn a_connection_that_has_died_in_silence_is_noticed() {
    let case = Case::exclusive("silence");
    let proxy = ApiProxy::start();
    let pod = case.run("user", NODE1, &optional_sources(&case));
    proxy.silence();
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    pod.shows("/config/color", "green");
}

#[test]
fn an_agent_that_starts_with_no_api_server_removes_nothing_and_still_unpublishes() {
    let case = Case::exclusive("offline");
    let driver = case.install("share", "", BIND);
    let pod = case.run(
        "user",
        NODE1,
        &[
            &optional_sources(&case)[..],
            &[driver.inline("data", json!({}))],
        ]
        .concat(),
    );
    let extra = grpc::request(&pod, "extra", json!({"flexor.dev/driver": driver.name}));
    grpc::publish(NODE1, csi::FLEX, &extra).unwrap();
    let color = || {
        NODE1
            .read(&format!("{}/color", pod.target("config")))
            .unwrap()
    };
    {
        let _cut = Undo::after(
            NODE1,
            "ip route add unreachable 10.96.0.1",
            "ip route delete unreachable 10.96.0.1",
        );
        let old = NODE1.agent_pid().unwrap();
        NODE1.run(&format!("kill -KILL {old}; rm {}", driver.file_on(NODE1)));
        case.edit("ConfigMap", "app", json!({"color": "green"}));
        becomes(
            || grpc::unpublish(NODE1, csi::FLEX, &extra).map_err(|status| status.to_string()),
            Ok(()),
        );
        becomes(|| NODE1.read(&driver.file_on(NODE1)).is_some(), true);
        assert_eq!(
            (color().as_str(), driver.calls_of("unmount").len()),
            ("red", 1)
        );
    }
    becomes(color, "green");
    NODE1.wait_for_agent();
    pod.delete();
}
