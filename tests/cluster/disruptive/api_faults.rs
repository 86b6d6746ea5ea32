//! Tests the agent when the API server returns errors, stalls, goes silent or is unreachable.

use super::*;
use crate::{
    csi,
    harness::detour::{ApiProxy, Fault},
};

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
fn refusals_and_delays_keep_the_files_and_are_caught_up_on() {
    let case = Case::exclusive("refusals");
    let (driver, proxy) = (case.install("share", "", BIND), ApiProxy::http());
    let volumes = [
        &optional_sources(&case)[..],
        &[driver.inline("data", json!({}))],
    ]
    .concat();
    let faults = [
        Fault::Status(403),
        Fault::Status(410),
        Fault::Status(429),
        Fault::Status(500),
        Fault::Slow,
    ];
    let pods_to_delete: Vec<Pod> = (0..faults.len())
        .map(|n| case.launch(&format!("leaver{n}"), NODE1, &volumes, json!({})))
        .collect();
    let (pod, mut shown) = (case.run("user", NODE1, &volumes), "red".to_owned());
    for (fault, pod_to_delete) in faults.into_iter().zip(
        pods_to_delete
            .into_iter()
            .map(Pod::running)
            .collect::<Vec<_>>(),
    ) {
        proxy.set(fault);
        pod_to_delete.delete();
        case.edit("ConfigMap", "app", json!({"color": format!("{fault:?}")}));
        if fault == Fault::Status(403) {
            assert_has(&pod.event("SourceUnreadable"), "refused with 403");
            becomes(
                || api::condition(&case.get("FlexNode", "node1"), "Ready")["reason"].take(),
                "PodsUnreadable",
            );
        }
        assert_eq!(pod.exec("cat /config/color"), shown, "{fault:?}");
        proxy.set(Fault::None);
        shown = format!("{fault:?}");
        pod.shows("/config/color", &shown);
    }
    // The watch of an object ends with its last volume.
    let open = proxy.open_streams();
    pod.delete();
    until(|| proxy.open_streams(), |now| *now < open);
}

#[test]
fn a_connection_that_has_died_in_silence_is_noticed() {
    let case = Case::exclusive("silence");
    let proxy = ApiProxy::tcp();
    let pod = case.run("user", NODE1, &optional_sources(&case));
    proxy.set(Fault::Slow);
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
