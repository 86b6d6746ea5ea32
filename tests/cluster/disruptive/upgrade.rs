//! Upgrades from the last release, which `scripts/last-release` builds, while pods use every kind
//! of volume and a rollout is half done.

use std::{cell::Cell, fs, path::PathBuf};

use super::{
    installs::{reinstall, wait_for_rollout},
    *,
};
use crate::{
    chart::helm,
    disks::wait_until_released,
    harness::{claims::*, plugin::with_plugin},
    live::app_and_db,
};

const OLD_TAG: &str = "0.2.0";
const NEW_TAG: &str = env!("CARGO_PKG_VERSION");

fn last_release() -> PathBuf {
    repository().join("target/last-release")
}

/// A cluster that has never had Flexor. Dropping it installs the current manifests again.
struct EmptyCluster;

impl EmptyCluster {
    fn new() -> Self {
        let image = last_release().join("target/flexor-test-image.tar");
        assert!(image.exists(), "run scripts/last-release");
        lab(&["load", image.to_str().unwrap()]);
        Self::uninstall();
        Self
    }

    fn uninstall() {
        kubectl("delete flexdrivers --all");
        helm("uninstall flexor -n flexor-system --ignore-not-found").unwrap();
        kubectl(&format!(
            "delete --ignore-not-found -k {}/manifests",
            repository().display()
        ));
        for node in NODES {
            node.run("find /var/lib/flexor -xdev -mindepth 1 -delete");
        }
    }
}

impl Drop for EmptyCluster {
    fn drop(&mut self) {
        // After a failure, volumes may still be mounted, and their drivers would never be deleted.
        if !std::thread::panicking() {
            helm("uninstall flexor -n flexor-system --ignore-not-found").unwrap();
        }
        reinstall();
    }
}

/// Applies the manifests of a release, with the given images.
fn apply(release: PathBuf, agent: &str, controller: &str) {
    let overlay = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::os::unix::fs::symlink(release.join("manifests"), overlay.path().join("base")).unwrap();
    let container = "/spec/template/spec/containers/0";
    let image = |tag| json!({"op": "replace", "path": format!("{container}/image"), "value": format!("flexor.invalid/flexor:{tag}")});
    let patches = [
        ("DaemonSet", json!([image(agent)])),
        ("Deployment", json!([image(controller)])),
    ]
    .map(|(kind, patch)| json!({"target": {"kind": kind}, "patch": patch.to_string()}));
    let kustomization = json!({"resources": ["base"], "patches": patches});
    fs::write(
        overlay.path().join("kustomization.yaml"),
        kustomization.to_string(),
    )
    .unwrap();
    kubectl(&format!("apply -k {}", overlay.path().display()));
    wait_for_versions(agent, controller);
}

fn apply_unchanged(release: PathBuf, tag: &str) {
    kubectl(&format!("apply -k {}/manifests", release.display()));
    wait_for_versions(tag, tag);
}

fn run_helm(command: &str, release: PathBuf, flags: &str, tag: &str) {
    let chart = release.join("charts/flexor");
    helm(&format!(
        "{command} flexor {} -n flexor-system {flags}",
        chart.display()
    ))
    .unwrap();
    wait_for_versions(tag, tag);
}

/// Waits until the programs that run say that they have these versions.
#[track_caller]
fn wait_for_versions(agent: &str, controller: &str) {
    wait_for_rollout();
    let has = |scrape: &String, tag: &str| scrape.contains(&format!("version=\"{tag}\""));
    for node in NODES {
        assert!(has(&node.metrics(), agent));
    }
    until(crate::monitoring::leader_metrics, |scrape| {
        has(scrape, controller)
    });
}

struct Workload<'a> {
    case: &'a Case,
    /// The last of them is in the middle of a rollout.
    drivers: [Driver<'a>; 5],
    pods: [Pod<'a>; 2],
    claims: [String; 3],
    /// What must stay as it is, from before the upgrade.
    fingerprint: Value,
    checks: Cell<u32>,
}

impl<'a> Workload<'a> {
    fn start(case: &'a Case) -> Self {
        let supervised = json!({"kubeletPlugin": "Supervised"});
        let drivers = [
            case.install("share", "", BIND),
            fuse_driver(case),
            case.install("disk", "", DISK),
            case.declare("supervised", &script("", BIND), supervised)
                .ready(),
            case.install("rolling", "", BIND),
        ];
        let [share, fuse, disk, supervised, rolling] = &drivers;
        let claims =
            ["first", "second", "new"].map(|name| case.claim(name, disk, "8Mi", json!({})));
        let shared = [
            share.inline("inline", json!({})),
            share.native("native", json!({})),
            fuse.inline("fuse", json!({})),
            supervised.native("supervised", json!({})),
            rolling.inline("rolling", json!({})),
        ];
        let live = app_and_db(case, json!({}));
        let pods = [0, 1]
            .map(|index| {
                let volumes = [&live[..], &shared, &[claimed("disk", &claims[index])]].concat();
                case.launch(NODES[index].name, NODES[index], &volumes, json!({}))
            })
            .map(Pod::running);
        for pod in &pods {
            pod.exec(&format!(
                "for folder in {}; do echo 0 >$folder$folder-$(hostname); done",
                Self::FOLDERS
            ));
        }

        let gate = r#"init) [ "$(hostname)" = node1 ] || [ -e "$home/open" ] || fail closed ;;"#;
        rolling.edit(
            json!({"source": {"script": script(gate, BIND)}, "rollout": {"maxUnavailable": 1}}),
        );
        rolling.reports("InitFailed");
        let mut workload = Self {
            case,
            drivers,
            pods,
            claims,
            fingerprint: Value::Null,
            checks: Cell::new(0),
        };
        workload.fingerprint = workload.fingerprint();
        workload
    }

    const FOLDERS: &'static str = "/inline /native /fuse /supervised /rolling /disk";

    fn fingerprint(&self) -> Value {
        let containers = self.pods.each_ref().map(|pod| {
            let status = &pod.get()["status"]["containerStatuses"][0];
            json!([status["containerID"], status["restartCount"]])
        });
        let served = NODES.map(|node| {
            let reports = items(&self.case.get("FlexNode", node.name)["status"]["drivers"]);
            Vec::from_iter(
                reports
                    .iter()
                    .map(|report| json!([report["observedRevision"], report["revision"]])),
            )
        });
        let revisions = json!([
            self.drivers
                .each_ref()
                .map(|driver| driver.get()["status"]["revision"].take()),
            served
        ]);
        // A driver that is installed again gets a new file. A shim is Flexor's own program, and has to.
        let files = [0, 1, 2, 4].map(|index| {
            NODES.map(|node| {
                node.run(&format!(
                    "stat -c '%i %z' '{}'",
                    self.drivers[index].file_on(node)
                ))
            })
        });
        let stored = api::list(
            "ControllerRevision",
            "flexor-system",
            "labelSelector=flexor.dev/flexdriver",
        );
        let stored: Vec<Value> = stored
            .iter()
            .map(|revision| revision["metadata"]["uid"].clone())
            .collect();
        json!({"containers": containers, "revisions": revisions, "files": files, "stored": stored})
    }

    /// Checks that nothing was disturbed, that edits arrive, and that a new pod can come and go.
    #[track_caller]
    fn check(&self) {
        self.check_while(|| ());
    }

    /// `meanwhile` runs while the new pod starts.
    #[track_caller]
    fn check_while(&self, meanwhile: impl FnOnce()) {
        let (case, [share, _, disk, supervised, rolling]) = (self.case, &self.drivers);
        let (before, now) = (self.checks.get(), self.checks.get() + 1);
        self.checks.set(now);
        case.edit("ConfigMap", "app", json!({"color": now.to_string()}));
        case.edit("Secret", "db", json!({"password": now.to_string()}));
        let volumes = [
            share.inline("inline", json!({})),
            supervised.native("supervised", json!({})),
            claimed("disk", &self.claims[2]),
        ];
        let new = case.launch(
            &format!("new{now}"),
            NODES[now as usize % 2],
            &volumes,
            json!({}),
        );
        for pod in &self.pods {
            pod.shows("/config/color /config/password", &format!("{now}{now}"));
            let read = pod.exec(&format!(
                "for folder in {}; do cat $folder$folder-$(hostname); echo {now} >$folder$folder-$(hostname); done",
                Self::FOLDERS
            ));
            assert_eq!(read, vec![before.to_string(); 6].join("\n"));
        }
        meanwhile();
        let new = new.running();
        assert_eq!(
            new.exec("echo >>/disk/visits; wc -l </disk/visits"),
            now.to_string()
        );
        new.delete();
        wait_until_released(disk, &self.claims[2]);
        for driver in &self.drivers[..4] {
            until(
                || driver.reports("Probed"),
                |status| status["readyNodes"] == 2,
            );
        }
        rolling.reports("InitFailed");
        assert_eq!(self.fingerprint(), self.fingerprint);
    }

    /// Lets the rollout end, deletes everything, and checks that nothing is left on the nodes.
    fn finish(self) {
        let [_, _, disk, _, rolling] = &self.drivers;
        fs::write(rolling.home("open"), "").unwrap();
        // A new agent probes at once, where the old one would wait for its next try.
        NODE2.crash_agent();
        until(
            || rolling.reports("Probed"),
            |status| status["stableRevision"] == status["revision"],
        );
        api::delete("Pod", &self.case.name, "");
        self.pods.into_iter().for_each(Pod::delete);
        self.claims
            .iter()
            .for_each(|claim| wait_until_released(disk, claim));
        kubectl("delete flexdrivers --all");
        for node in NODES {
            becomes(
                || node.run("cd /var/lib/flexor; find . -type f || echo changing"),
                "./kubelet.json",
            );
            assert_eq!(node.mounts(&self.case.name), Vec::<String>::new());
            assert!(
                self.drivers
                    .iter()
                    .all(|driver| node.read(&driver.file_on(node)).is_none())
            );
        }
    }
}

#[test]
fn by_kustomize_with_a_mix_of_versions() {
    let case = Case::exclusive("upgrade");
    let _cluster = EmptyCluster::new();
    apply_unchanged(last_release(), OLD_TAG);
    let workload = Workload::start(&case);

    // A new controller over old agents, as in the middle of every upgrade. An attach has to wait for the new agent.
    apply(repository(), OLD_TAG, NEW_TAG);
    workload.check_while(|| {
        until(
            || kubectl("get flextasks"),
            |tasks| tasks.contains("Attach"),
        );
        apply_unchanged(repository(), NEW_TAG);
    });
    let rolling = workload.drivers[4].get()["status"].take();
    assert_ne!(rolling["stableRevision"], rolling["revision"]);
    workload.finish();
}

#[test]
fn by_helm_after_a_move_from_kustomize() {
    let case = Case::exclusive("helm-upgrade");
    let _cluster = EmptyCluster::new();
    apply_unchanged(last_release(), OLD_TAG);
    let workload = Workload::start(&case);
    // These flags leave kubectl as a second owner of each field.
    run_helm(
        "install",
        last_release(),
        "--take-ownership --force-conflicts",
        OLD_TAG,
    );
    run_helm("upgrade", repository(), "--server-side=false", NEW_TAG);
    workload.check();
    // Helm remembers that flag, so a later upgrade needs none.
    run_helm(
        "upgrade",
        repository(),
        "--set agent.resources.requests.cpu=20m",
        NEW_TAG,
    );
    workload.finish();
}

#[test]
fn work_in_flight_is_finished_once_and_stored_volumes_are_still_deleted() {
    let case = Case::exclusive("in-flight");
    let _cluster = EmptyCluster::new();
    apply_unchanged(last_release(), OLD_TAG);
    let folders = case.folder_driver("folders");
    let disk = case.install(
        "disk",
        r#"attach) while [ -e "$home/hold" ]; do sleep 0.05; done ;;"#,
        DISK,
    );
    let class = case.class("now", &folders.name, at_once_on(NODE1));
    let [old, leaving] = ["old", "leaving"].map(|name| {
        case.request(name, &class, "1Mi", json!({}));
        case.bound(name)
    });
    let mut saved = api::get("PersistentVolume", "", &leaving);
    fs::create_dir_all(disk.home("")).unwrap();
    let holds = [folders.home("hold"), disk.home("hold")];
    holds.iter().for_each(|file| fs::write(file, "").unwrap());
    case.request("new", &class, "1Mi", json!({}));
    case.delete(CLAIM, "leaving");
    let claim = case.claim("pv", &disk, "8Mi", json!({}));
    let pod = case.launch("user", NODE2, &[claimed("disk", &claim)], json!({}));
    let counts = || {
        [
            folders.calls_of("provision"),
            folders.calls_of("delete"),
            disk.calls_of("attach"),
        ]
        .map(|calls| calls.len())
    };
    becomes(counts, [3, 1, 1]);

    apply_unchanged(repository(), NEW_TAG);
    // No call overlaps the one that the old agent has left.
    assert_eq!(counts(), [3, 1, 1]);
    holds.iter().for_each(|file| fs::remove_file(file).unwrap());
    let mut expected = vec![old, case.bound("new")];
    expected.sort();
    becomes(|| folders.stored(), expected);
    wait_until_deleted(&leaving);
    // A copy of that volume is not taken for the original.
    saved["metadata"]["resourceVersion"] = Value::Null;
    saved["metadata"]["managedFields"] = Value::Null;
    for copy in [
        saved.clone(),
        merged(saved, json!({"metadata": {"finalizers": null}})),
    ] {
        let uid = text(&api::create("", copy).unwrap()["metadata"]["uid"]);
        until(
            || volume_events(&leaving),
            |events| events.contains(&format!("seen-with-claim={uid}")),
        );
        api::delete("PersistentVolume", "", &leaving);
        wait_until_deleted(&leaving);
    }
    pod.running().delete();
    wait_until_released(&disk, &claim);

    // A volume of the last release keeps its attach step until it is adopted.
    let csi_drivers = || {
        ["old", "new"].map(|claim| {
            api::get("PersistentVolume", "", &case.bound(claim))["spec"]["csi"]["driver"].take()
        })
    };
    assert_eq!(csi_drivers(), ["flex.flexor.dev"; 2]);
    let volumes = [claimed("old", "old"), claimed("new", "new")];
    let before = case.run("before", NODE1, &volumes);
    before.exec("echo precious | tee /old/file >/new/file");
    before.delete();
    for (from, node) in [(NODE1, NODE2), (NODE2, NODE1)] {
        // The class allows only node1, which the annotation does not mind.
        kubectl(&format!(
            "annotate pv {} flexor.dev/move-to={}",
            case.bound("old"),
            node.name
        ));
        case.event("old", &format!("has moved from {}", from.name));
        let pod = case
            .schedule(node.name, node, &volumes[..1], json!({}))
            .running();
        pod.shows("/old/file", "precious");
        pod.delete();
    }
    becomes(|| folders.stored().len(), 2);
    let adopted = with_plugin(&format!("flexor adopt --all -n {}", case.name)).expect(0);
    assert_eq!(
        (adopted.lines().count(), csi_drivers()),
        (2, [(); 2].map(|()| json!("mount.flexor.dev")))
    );
    let after = case.run("after", NODE1, &volumes);
    after.shows("/old/file /new/file", "precious\nprecious");
    assert_eq!(api::list("VolumeAttachment", "", ""), Vec::<Value>::new());
    after.delete();
    ["old", "new"]
        .iter()
        .for_each(|claim| case.delete_claim(claim));
    assert_eq!((folders.stored(), case.volumes()), (vec![], vec![]));
    kubectl("delete flexdrivers --all");
}

#[test]
fn the_ready_made_drivers_change_under_mounted_volumes() {
    use crate::ready_made::{inline, open_to_inline_volumes, persistent, serve_git};
    let case = Case::exclusive("drivers");
    let _cluster = EmptyCluster::new();
    let apply_drivers = |release: PathBuf| {
        kubectl(&format!("apply -k {}/manifests/drivers", release.display()));
        for name in ["flexor-git", "flexor-loop"] {
            let is_ready = |driver: &Value| {
                api::condition(driver, "Ready")["reason"] == "Probed"
                    && driver["status"]["observedGeneration"] == driver["metadata"]["generation"]
            };
            until(|| case.get("FlexDriver", name), is_ready);
        }
    };
    apply_unchanged(last_release(), OLD_TAG);
    apply_drivers(last_release());
    let _git = serve_git(&case);
    let volumes = [
        persistent(&case, "pv", "loop", json!({"size": "8Mi"}), json!({})),
        merged(
            inline("loop", json!({"size": "8M"})),
            json!({"name": "inline"}),
        ),
        merged(
            inline("git", json!({"repository": "git://10.96.1.2/site.git"})),
            json!({"name": "git"}),
        ),
    ];
    let visit = |pod: &Pod, expected: &str| {
        let seen = pod.exec("echo >>/data/visits; echo >>/inline/visits; cat /data/visits /inline/visits | wc -l; cat /git/site/page");
        assert_eq!(seen, format!("{expected}\nsecond"));
    };
    let first = case.run("first", NODE1, &volumes);
    visit(&first, "2");

    apply_unchanged(repository(), NEW_TAG);
    apply_drivers(repository());
    let new = case.launch("new", NODE1, &volumes, json!({}));
    new.event("closed to inline volumes");
    visit(&first, "4");
    open_to_inline_volumes(&case);
    let new = new.running();
    visit(&new, "6");
    // The two share the inline disk, so a record of the first stays until both have gone.
    case.delete("Pod", "first");
    new.delete();
    becomes(|| NODE1.traces(&first.uid), Vec::<String>::new());
    becomes(
        || NODE1.list("/var/lib/flexor-loop/attached"),
        Vec::<String>::new(),
    );
    let last = case.run("last", NODE1, &volumes);
    visit(&last, "8");
    last.delete();
    assert_eq!(NODE1.list("/var/lib/flexor-git"), Vec::<String>::new());
    kubectl("delete flexdrivers --all");
}
