//! A namespace that does all it can, within the API server's limits, to wear out the agent of the first node.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use super::{drivers::*, *};

/// More hung mounts than a process with the usual limit of open files could supervise.
const HUNG_MOUNTS: usize = 300;
/// Live volumes of one pod that wait for a ConfigMap.
const WAITING_MOUNTS: usize = 1000;

/// Gives the agents a memory limit of 128 MiB until it is dropped.
pub struct MemoryLimit;

impl MemoryLimit {
    pub fn set() -> Self {
        Self::patch(json!({"memory": "128Mi"}));
        Self
    }

    fn patch(limits: Value) {
        let containers = json!([{"name": "agent", "resources": {"limits": limits}}]);
        let patch = json!({"spec": {"template": {"spec": {"containers": containers}}}});
        kubectl(&format!("patch -n flexor-system daemonset/flexor-agent -p {patch}"));
        kubectl("rollout status -n flexor-system --timeout 2m daemonset/flexor-agent");
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        Self::patch(Value::Null);
    }
}

/// A driver that binds a folder. With the option `hang` its mounts wait, and with `echo` they fail and quote
/// their options.
pub fn driver(case: &Case) -> Driver<'_> {
    let branches = r#"mount) case $3 in
        *'"hang"'*) [ -e "$home/released" ] || flock --shared "$home/gate" true; fail released ;;
        *'"echo"'*) printf %s "$3" >&2; exit 1 ;;
    esac ;;"#;
    case.install("share", branches, BIND)
}

fn keys(count: usize) -> Value {
    (0..count).map(|number| (format!("k{number}"), json!(format!("v{number}x")))).collect()
}

fn from_large(name: &str, paths: impl Iterator<Item = String>, attributes: Value) -> [Value; 2] {
    let items: Vec<Value> = paths.map(|path| json!({"key": "filling", "path": path})).collect();
    live(name, "configMap", json!({"name": "large", "items": items}), attributes)
}

/// Runs `meanwhile` while the namespace of `case` fills its share of memory, edits large objects without a pause,
/// has mounts that hang, and has pods that the agent must refuse again and again.
pub fn while_greedy(case: &Case, driver: &Driver, meanwhile: impl FnOnce()) {
    case.config_map("large", json!({"filling": "x".repeat(1_000_000), "round": "0"}));
    case.secret("many", keys(20_000));
    case.secret("fitting", keys(2_500));
    let launch = |name: &str, volumes: &[Value]| case.launch(name, NODE1, volumes, json!({}));
    let with_secret = |secret: &str| {
        let reference = json!({"csi": {"nodePublishSecretRef": {"name": secret}}});
        let volume =
            |number| merged(driver.inline(&format!("v{number}"), json!({"echo": ""})), reference.clone());
        (0..20).map(volume).collect::<Vec<_>>()
    };
    let templates =
        from_large("v", (0..400).map(|number| format!("{number}.tmpl")), json!({"render": ".tmpl"}));
    let long_path = from_large("v", [vec!["x".repeat(155); 26].join("/")].into_iter(), json!({}));
    for (pod, refusal) in [
        (launch("templates", &templates), "size cap"),
        (launch("long-path", &long_path), "is longer than 4000 bytes"),
        (launch("many-keys", &with_secret("many")), "name a smaller Secret"),
        (launch("fitting-keys", &with_secret("fitting")), "[redacted]"),
    ] {
        pod.event(refusal);
    }

    let copy = |number| live(&format!("v{number}"), "configMap", json!({"name": "large"}), json!({}));
    launch("copies", &(0..60).flat_map(copy).collect::<Vec<_>>()).event("one namespace may fill");

    let gate = std::fs::File::create(driver.home("gate")).unwrap();
    gate.lock().unwrap();
    let hanging = |number| driver.inline(&format!("v{number}"), json!({"hang": ""}));
    launch("hung", &(0..HUNG_MOUNTS).map(hanging).collect::<Vec<_>>());
    until(|| driver.read("calls").matches("\"hang\"").count(), |hung| *hung >= 32);

    let absent = live("v", "configMap", json!({"name": "absent"}), json!({}));
    let waiting =
        (0..WAITING_MOUNTS).map(|number| merged(absent[1].clone(), json!({"name": format!("v{number}")})));
    launch("waiting", &waiting.chain([absent[0].clone()]).collect::<Vec<_>>())
        .event("are waiting to be mounted");

    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in (0_u64..).take_while(|_| !is_over.load(Relaxed)) {
                let filling = (round % 10).to_string();
                case.edit("ConfigMap", "large", json!({"filling": filling.repeat(1_000_000)}));
                case.patch(
                    "Pod",
                    "hung",
                    json!({"metadata": {"annotations": {"a": filling.repeat(250_000)}}}),
                );
            }
        });
        let _stop = Stop(&is_over);
        meanwhile();
    });
    std::fs::write(driver.home("released"), "").unwrap();
    drop(gate);
    api::delete("Pod", &case.name, "");
    becomes(|| api::list("Pod", &case.name, "").len(), 0);
}

/// Ends the edits even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
