//! Simulates a namespace that puts as much load on the first node's agent as the API server's
//! limits allow.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use super::{drivers::*, *};

/// This is more hung mounts than a process could supervise with the usual limit on open files.
const HUNG_MOUNTS: usize = 300;

/// Gives the agents a memory limit of 128 MiB until this value is dropped.
pub struct MemoryLimit;

impl MemoryLimit {
    pub fn set() -> Self {
        Self::patch(json!({"memory": "128Mi"}));
        Self
    }

    fn patch(limits: Value) {
        let containers = json!([{"name": "agent", "resources": {"limits": limits}}]);
        let patch = json!({"spec": {"template": {"spec": {"containers": containers}}}});
        kubectl(&format!(
            "patch -n flexor-system daemonset/flexor-agent -p {patch}"
        ));
        kubectl("rollout status -n flexor-system --timeout 2m daemonset/flexor-agent");
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        Self::patch(Value::Null);
    }
}

/// Installs a driver that bind-mounts a folder. With the option `hang`, a mount blocks. With the
/// option `echo`, a mount fails and prints its options.
pub fn driver(case: &Case) -> Driver<'_> {
    let branches = r#"mount) case $3 in
        *'"hang"'*) [ -e "$home/released" ] || flock --shared "$home/gate" true; fail released ;;
        *'"echo"'*) printf %s "$3" >&2; exit 1 ;;
    esac ;;"#;
    case.install("share", branches, BIND)
}

fn keys(count: usize) -> Value {
    (0..count)
        .map(|number| (format!("k{number}"), json!(format!("v{number}x"))))
        .collect()
}

fn from_large(name: &str, paths: impl Iterator<Item = String>, attributes: Value) -> [Value; 2] {
    let items: Vec<Value> = paths
        .map(|path| json!({"key": "filling", "path": path}))
        .collect();
    live(
        name,
        "configMap",
        json!({"name": "large", "items": items}),
        attributes,
    )
}

/// Runs `meanwhile` while the namespace of `case` fills its share of memory, edits large objects
/// without a pause, has mounts that hang, and has pods that the agent must refuse again and again.
///
/// `waiting_mounts` is the number of live volumes, all in one pod, that wait for a missing ConfigMap.
pub fn while_greedy(case: &Case, driver: &Driver, waiting_mounts: usize, meanwhile: impl FnOnce()) {
    case.config_map(
        "large",
        json!({"filling": "x".repeat(1_000_000), "round": "0"}),
    );
    case.secret("many", keys(20_000));
    case.secret("fitting", keys(2_500));
    let launch = |name: &str, volumes: &[Value]| case.launch(name, NODE1, volumes, json!({}));
    let with_secret = |secret: &str| {
        let reference = json!({"csi": {"nodePublishSecretRef": {"name": secret}}});
        let volume = |number| {
            merged(
                driver.inline(&format!("v{number}"), json!({"echo": ""})),
                reference.clone(),
            )
        };
        (0..20).map(volume).collect::<Vec<_>>()
    };
    let templates = from_large(
        "v",
        (0..400).map(|number| format!("{number}.tmpl")),
        json!({"render": ".tmpl"}),
    );
    let long_path = from_large(
        "v",
        [vec!["x".repeat(155); 26].join("/")].into_iter(),
        json!({}),
    );
    for (pod, refusal) in [
        (launch("templates", &templates), "size cap"),
        (launch("long-path", &long_path), "is longer than 4000 bytes"),
        (
            launch("many-keys", &with_secret("many")),
            "name a smaller Secret",
        ),
        (
            launch("fitting-keys", &with_secret("fitting")),
            "[redacted]",
        ),
    ] {
        pod.event(refusal);
    }

    let copy = |number| {
        live(
            &format!("v{number}"),
            "configMap",
            json!({"name": "large"}),
            json!({}),
        )
    };
    launch("copies", &(0..60).flat_map(copy).collect::<Vec<_>>()).event("one namespace may fill");

    let gate = std::fs::File::create(driver.home("gate")).unwrap();
    gate.lock().unwrap();
    let hanging = |number| driver.inline(&format!("v{number}"), json!({"hang": ""}));
    launch("hung", &(0..HUNG_MOUNTS).map(hanging).collect::<Vec<_>>());
    until(
        || driver.read("calls").matches("\"hang\"").count(),
        |hung| *hung >= 32,
    );

    let absent = live("v", "configMap", json!({"name": "absent"}), json!({}));
    let waiting = (0..waiting_mounts)
        .map(|number| merged(absent[1].clone(), json!({"name": format!("v{number}")})));
    launch(
        "waiting",
        &waiting.chain([absent[0].clone()]).collect::<Vec<_>>(),
    )
    .event("FailedMount");

    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in (0_u64..).take_while(|_| !is_over.load(Relaxed)) {
                let filling = (round % 10).to_string();
                case.edit(
                    "ConfigMap",
                    "large",
                    json!({"filling": filling.repeat(1_000_000)}),
                );
                case.patch(
                    "Pod",
                    "templates",
                    json!({"metadata": {"annotations": {"a": filling.repeat(250_000)}}}),
                );
            }
        });
        let _stop = StopOnDrop(&is_over);
        meanwhile();
    });
    std::fs::write(driver.home("released"), "").unwrap();
    drop(gate);
    api::delete("Pod", &case.name, "");
    becomes(|| api::list("Pod", &case.name, "").len(), 0);
}

/// Stops the editing thread when dropped, even if the test fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
