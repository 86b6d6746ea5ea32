//! Measures how long drivers and pods take to become Ready.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1;
use kube::{
    Api, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};

use crate::{harness::*, in_parallel, percentile, row, usage};

const PODS: usize = 40;
const ROUNDS: usize = 15;
/// This driver does as little as possible, so that its own time does not hide Flexor's.
pub const DRIVER: &str = r#"#!/bin/sh
case $1 in
  mount) mount -t tmpfs tmpfs "$2" ;;
  unmount) umount "$2" ;;
esac && echo '{"status": "Success", "capabilities": {"attach": false}}'
"#;

pub fn drivers() {
    let case = Case::exclusive("drivers");
    let time = |number: usize| {
        let began = Instant::now();
        let driver = case.declare(&format!("d{number}"), DRIVER, json!({}));
        while api::condition(&driver.get(), "Ready")["status"] != "True" {
            std::thread::sleep(Duration::from_millis(5));
        }
        let took = began.elapsed();
        assert_eq!(driver.get()["status"]["readyNodes"], 2);
        case.delete("FlexDriver", &driver.resource);
        took
    };
    let times: Vec<Duration> = (0..20).map(time).collect();
    let [median, worst] = [50, 100].map(|percent| percentile(&times, percent));
    row(
        "FlexDriver applied until Ready on two nodes",
        format!("p50 {median:.0?}, worst {worst:.0?}"),
    );
}

/// Waits until `count` pods in the case's namespace are Ready.
pub fn wait_for_ready_pods(case: &Case, count: usize) {
    let is_ready = |pod: &v1::Pod| {
        let mut conditions = pod
            .status
            .iter()
            .flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    };
    api::RUNTIME.block_on(async {
        let pods = Api::<v1::Pod>::namespaced(api::CLIENT.clone(), &case.name);
        let mut changes = watcher(pods, Default::default()).applied_objects().boxed();
        let mut ready = std::collections::HashSet::new();
        while ready.len() < count {
            let change = tokio::time::timeout(Duration::from_secs(150), changes.try_next()).await;
            ready.extend(
                change
                    .unwrap()
                    .unwrap()
                    .filter(is_ready)
                    .map(|pod| pod.name_any()),
            );
        }
    });
}

pub fn pods() {
    let case = Case::exclusive("starts");
    let driver = case.declare("scratch", DRIVER, json!({})).ready();
    case.config_map("app", json!({"color": "red"}));
    case.secret("db", json!({"password": "first"}));
    let sources = [
        ("a", "configMap", json!({"name": "app"})),
        ("b", "secret", json!({"secretName": "db"})),
    ];
    let kinds: [(&str, Vec<Value>); 4] = [
        (
            "a native ConfigMap and Secret",
            sources
                .clone()
                .map(|(name, kind, source)| volume(name, kind, source))
                .into(),
        ),
        (
            "the same, live",
            sources
                .map(|(name, kind, source)| live(name, kind, source, json!({})))
                .concat(),
        ),
        (
            "two native flex volumes",
            ["a", "b"].map(|name| driver.native(name, json!({}))).into(),
        ),
        (
            "the same, through CSI",
            ["a", "b"].map(|name| driver.inline(name, json!({}))).into(),
        ),
    ];
    let mut results = kinds.each_ref().map(|_| (vec![], 0.0));
    // Alternate between the kinds, so that a change in the machine's speed affects all of them
    // equally.
    for _ in 0..ROUNDS {
        for ((_, volumes), (times, cpu)) in kinds.iter().zip(&mut results) {
            let (cpu_before, began) = (usage::cpu_seconds(), Instant::now());
            in_parallel(4, PODS, |number| {
                drop(case.launch(&format!("p{number}"), NODE1, volumes, json!({})))
            });
            wait_for_ready_pods(&case, PODS);
            times.push(began.elapsed());
            *cpu += (usage::cpu_seconds() - cpu_before) / ROUNDS as f64;
            api::delete("Pod", &case.name, "");
            becomes(|| api::list("Pod", &case.name, "").len(), 0);
        }
    }
    let native = percentile(&results[0].0, 50);
    for ((kind, _), (times, cpu)) in kinds.iter().zip(results) {
        let [best, median, worst] = [1, 50, 100].map(|percent| percentile(&times, percent));
        let ratio = median.div_duration_f64(native);
        row(
            format!("{PODS} pods until Ready, with {kind}"),
            format!(
                "{median:.1?} ({ratio:.2} times the first; {best:.1?} to {worst:.1?}); agent CPU {cpu:.2} s"
            ),
        );
    }
}
