//! Runs a seeded random mix of pod churn, edits, upgrades and faults, then checks that nothing is
//! wrong or left over. `FLEXOR_SOAK_SECONDS` sets the duration and `FLEXOR_SOAK_SEED` sets the
//! seed.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{
    moving_log::{MovingLog, SEPARATE_DEVICES},
    secret_search::{assert_search_finds_planted_secret, places_containing},
    *,
};
use crate::harness::{
    claims::{CLAIM, HOSTNAME, claim_spec, clone_of},
    traveller::Traveller,
};

const PODS_AT_ONCE: usize = 12;
const CLAIMS_AT_ONCE: usize = 5;
/// The live volumes of each pod. An entry holds the volume's name, one attribute, and that
/// attribute's value.
const LIVE_VOLUMES: [(&str, &str, &str); 5] = [
    ("atomic", "update", "atomic"),
    ("in-place", "update", "in-place"),
    ("owned", "defaultUser", "1000"),
    ("rendered", "render", ".tmpl"),
    ("plain", "spreadSeconds", "0"),
];
const FLEX_VOLUMES: [&str; 3] = ["share", "fuse", "disk"];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a whole number"))
    })
}

struct Soak<'a> {
    case: &'a Case,
    drivers: [Driver<'a>; 3],
    /// Provisions the claims. `classes` has one for pods' own volumes, and one that binds at once.
    folders: Driver<'a>,
    classes: [String; 2],
    /// Each pod also has a share of its own, whose driver notes a `delete` under a mount.
    share_class: String,
    /// The claim of a disk on each node, which all its pods share, and which has no attach step.
    local_disks: [String; 2],
    claims: VecDeque<String>,
    rng: Rng,
    canary: String,
    edits: u64,
    starting: VecDeque<Pod<'a>>,
    running: Vec<Pod<'a>>,
    /// The name and the UID of each pod that has run and been deleted.
    ended: Vec<(String, String)>,
    done: BTreeMap<&'static str, u64>,
}

impl Soak<'_> {
    fn count(&mut self, what: &'static str) {
        *self.done.entry(what).or_default() += 1;
    }

    fn launch(&mut self) {
        let name = format!(
            "p{}",
            self.starting.len() + self.running.len() + self.ended.len()
        );
        let sources =
            json!({"sources": [{"configMap": {"name": "app"}}, {"secret": {"name": "db"}}]});
        let secret = json!({"csi": {"nodePublishSecretRef": {"name": "db"}}});
        let mut volumes = LIVE_VOLUMES
            .map(|(name, key, value)| live(name, "projected", sources.clone(), json!({key: value})))
            .concat();
        let flex = self.drivers.iter().zip(FLEX_VOLUMES);
        volumes.extend(flex.map(|(driver, kind)| {
            merged(
                driver.inline(&format!("{kind}-{name}"), json!({"size": "4M"})),
                secret.clone(),
            )
        }));
        let template =
            json!({"volumeClaimTemplate": {"spec": claim_spec(&self.classes[0], "1Mi")}});
        volumes.push(volume("own", "ephemeral", template));
        let many = json!({"accessModes": ["ReadWriteMany"]});
        let template = json!({"volumeClaimTemplate": {"spec": merged(claim_spec(&self.share_class, "1Mi"), many)}});
        volumes.push(volume("own-share", "ephemeral", template));
        let node = self.rng.usize(..2);
        volumes.push(claimed("local-disk", &self.local_disks[node]));
        self.starting
            .push_back(self.case.schedule(&name, NODES[node], &volumes, json!({})));
    }

    /// Creates a claim, and deletes an earlier one at whatever step that has reached.
    fn churn_claims(&mut self) {
        let name = format!("c{}", self.edits);
        // Every other one is a clone, which pauses a pod.
        let source = (self.running.last().filter(|_| self.rng.bool()))
            .map(|pod| clone_of(&format!("{}-own", pod.name)));
        self.case
            .request(&name, &self.classes[1], "1Mi", source.unwrap_or(json!({})));
        self.claims.push_back(name);
        let doomed = match self.rng.u32(..3) {
            0 => self.claims.pop_back(),
            _ if self.claims.len() > CLAIMS_AT_ONCE => self.claims.pop_front(),
            _ => None,
        };
        doomed
            .iter()
            .for_each(|name| api::delete(CLAIM, &self.case.name, name));
        self.count("claims");
    }

    fn file(pod: &Pod, volume: &str, file: &str) -> std::path::PathBuf {
        pod.node.path(&format!("{}/{file}", pod.target(volume)))
    }

    /// Waits until the oldest starting pod is Ready, and writes a marker file in each of its flex
    /// volumes.
    fn wait_for_oldest_pod(&mut self) {
        let pod = self.starting.pop_front().unwrap().running();
        FLEX_VOLUMES.iter().for_each(|kind| {
            std::fs::write(
                Self::file(&pod, &format!("{kind}-{}", pod.name), &pod.name),
                &pod.uid,
            )
            .unwrap()
        });
        pod.exec(&format!("echo {} >/local-disk/{}", pod.uid, pod.name));
        self.running.push(pod);
    }

    fn delete_random_pod(&mut self) {
        let pod = self
            .running
            .swap_remove(self.rng.usize(..self.running.len()));
        for (volume, ..) in LIVE_VOLUMES {
            let read = |file| std::fs::read_to_string(Self::file(&pod, volume, file)).unwrap();
            becomes(
                || (read("edit"), read("password")),
                (self.edits.to_string(), self.canary.clone()),
            );
        }
        // The daemon may have been killed, and the container must have its volume again.
        pod.shows(&format!("/fuse-{0}/{0}", pod.name), &pod.uid);
        // After a deletion by force, the pod's own claims go while they are still mounted.
        let force = ["", "?gracePeriodSeconds=0"][self.rng.usize(..2)];
        api::delete("Pod", &self.case.name, &format!("{}{force}", pod.name));
        self.ended.push((pod.name, pod.uid));
    }

    fn inject_fault(&mut self) {
        let node = NODES[self.rng.usize(..2)];
        match self.rng.u32(..100) {
            0..40 | 70..80 => {
                // Kill after a random pause, so that the kill interrupts the work that has just
                // started.
                let kill = format!(
                    "sleep 0.{:02}; pkill -KILL --newest --full '^/flexor agent'",
                    self.rng.u32(..20)
                );
                // The second kill of each comes while it recovers from the first.
                for node in [NODES; 2].concat() {
                    becomes(|| node.try_run(&kill).is_ok(), true);
                    self.count("agent kills");
                }
                NODES.iter().for_each(Node::wait_for_agent);
            }
            40..46 => {
                let index = self.rng.usize(..3);
                self.drivers[index]
                    .edit(json!({"source": {"script": driver_script(index, self.edits)}}));
                self.count("driver upgrades");
            }
            46 => {
                lab(&["restart-kubelet", node.name]);
                self.count("kubelet restarts");
            }
            47 => {
                node.run(&format!(
                    "rm -f {}/plugins_registry/flex.flexor.dev-reg.sock",
                    node.kubelet_root
                ));
                self.count("sockets removed");
            }
            48 => {
                api::delete("Pod", "flexor-system", &leader());
                self.count("leaders deleted");
            }
            49..70 => {
                let kill = |pod: &Pod| {
                    pod.node
                        .try_run(&format!("pkill -KILL -f '^bindfs.*{}'", pod.uid))
                        .is_ok()
                };
                for _ in 0..self.running.iter().filter(|pod| kill(pod)).count() {
                    self.count("FUSE daemons killed");
                }
            }
            _ => {}
        }
    }
}

/// Returns a driver that prints its options and its secret, as careless drivers do. The driver
/// keeps no log of its calls, because that log would contain the canary secret.
fn driver_script(index: usize, version: u64) -> String {
    let leak = r#"mount) echo "$3 $(option "$3" kubernetes.io/secret/password | base64 -d)" >&2"#;
    let branches = [
        format!("{leak} ;;"),
        format!(r#"{leak}; try bindfs "$home/data" "$2"; ok ;;"#),
        format!("{leak} ;;"),
    ];
    script(
        &format!("# {version}\n{}", branches[index]),
        [BIND, BIND, DISK][index],
    )
    .replace(r#">>"$home/calls""#, ">/dev/null")
}

/// Returns the number of watches on single Secrets, as the API server counts them.
fn secret_watches() -> String {
    let metrics = api::send(http::Method::GET, "/metrics", &Value::Null).unwrap();
    let line = metrics.lines().find(|line| {
        line.starts_with("apiserver_longrunning_requests{")
            && line.contains(r#"resource="secrets",scope="resource""#)
    });
    line.unwrap().rsplit(' ').next().unwrap().to_owned()
}

/// Returns the number of the agent's file descriptors, except sockets, and whether any process of a
/// driver call is running.
fn agent_resources(node: Node) -> (String, bool) {
    let count = format!(
        "ls -l /proc/{}/fd | grep -vc socket:",
        node.agent_pid().unwrap()
    );
    (node.run(&count), node.has_calls_or_daemons())
}

#[test]
fn a_soak_leaves_everything_right_and_nothing_over() {
    let case = Case::exclusive("soak");
    let (seconds, seed) = (
        setting("FLEXOR_SOAK_SECONDS", 30),
        setting("FLEXOR_SOAK_SEED", 1),
    );
    let canary = format!("canary-{:x}", fastrand::u128(..));
    case.config_map("app", json!({"edit": "0"}));
    case.secret("db", json!({"password": canary}));
    let drivers = [0, 1, 2].map(|index| {
        case.declare(
            FLEX_VOLUMES[index],
            &driver_script(index, 0),
            json!({"heal": true}),
        )
        .ready()
    });
    let mover = case.install("mover", SEPARATE_DEVICES, DISK);
    let folders = case.folder_driver("folders");
    // One provision in eight fails after it has made its folder.
    let provision = text(&folders.get()["spec"]["commands"]["provision"]);
    folders.edit(json!({"commands": {"provision": format!("{provision}; [ $(od -An -N1 -tu1 /dev/urandom) -ge 32 ]")}}));
    let folders = folders.ready();
    let classes = [("late", "WaitForFirstConsumer"), ("now", "Immediate")]
        .map(|(name, mode)| case.class(name, &folders.name, json!({"volumeBindingMode": mode})));
    let commands = json!({
        "provision": "mkdir -p @HOME@/store/$FLEXOR_VOLUME",
        "mount": r#"mount --bind @HOME@/store/$FLEXOR_VOLUME "$FLEXOR_DIR"; touch "$FLEXOR_DIR/mounted""#,
        "unmount": r#"rm -f @HOME@/store/$FLEXOR_VOLUME/mounted; umount "$FLEXOR_DIR""#,
        "delete": "[ ! -e @HOME@/store/$FLEXOR_VOLUME/mounted ] || touch @HOME@/deleted-in-use; rm -rf @HOME@/store/$FLEXOR_VOLUME",
    });
    let shares = case.declare_commands("shares", commands, json!({})).ready();
    let local_disks = NODES.map(|node| {
        let term = json!({"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [node.name]}]});
        let spec = json!({"csi": {"driver": "mount.flexor.dev"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}});
        case.claim(node.name, &drivers[2], "64Mi", spec)
    });
    let at_rest = NODES.map(|node| until(|| agent_resources(node), |(_, has_calls)| !has_calls));
    let mut soak = Soak {
        case: &case,
        drivers,
        folders,
        classes,
        share_class: case.class("shares", &shares.name, json!({})),
        local_disks,
        claims: VecDeque::new(),
        rng: Rng::with_seed(seed),
        canary,
        edits: 0,
        starting: VecDeque::new(),
        running: vec![],
        ended: vec![],
        done: BTreeMap::new(),
    };

    let end = Instant::now() + Duration::from_secs(seconds);
    let mut logs = [0, 1].map(|turn| MovingLog::start(&case, &mover, turn));
    // A failed provision may leave a folder that a move must not delete, so these have a driver that does not fail.
    let steady = case.folder_driver("steady");
    let class = case.class("steady", &steady.name, json!({}));
    let mut travellers = ["a", "b"].map(|name| Traveller::start(&case, name, &class));
    // Even a very short soak runs until it has used both kinds of holder, and killed a daemon.
    while Instant::now() < end
        || logs.iter().any(|log| log.moves == 0)
        || !soak.done.contains_key("FUSE daemons killed")
    {
        logs.iter_mut().for_each(|log| _ = log.step(true));
        for traveller in &mut travellers {
            if traveller.has_arrived() {
                traveller.leave();
            } else if soak.rng.u32(..20) == 0 {
                traveller.run_plugin();
                soak.count("plugins killed");
            }
        }
        soak.launch();
        soak.edits += 1;
        case.edit("ConfigMap", "app", json!({"edit": soak.edits.to_string()}));
        soak.churn_claims();
        soak.inject_fault();
        if soak.starting.len() > PODS_AT_ONCE * 2 / 3 {
            soak.wait_for_oldest_pod();
        }
        if soak.starting.len() + soak.running.len() > PODS_AT_ONCE {
            soak.delete_random_pod();
        }
    }
    while !soak.starting.is_empty() {
        soak.wait_for_oldest_pod();
    }
    while !soak.running.is_empty() {
        soak.delete_random_pod();
    }

    let moves: usize = logs.iter().map(|log| log.moves).sum();
    let mut synced: usize = logs.map(MovingLog::finish).iter().sum();
    for mut traveller in travellers {
        synced += traveller.arrive();
        let copies = || {
            steady
                .stored()
                .iter()
                .filter(|own| **own == traveller.volume)
                .count()
        };
        becomes(copies, 1);
        *soak.done.entry("moves of local volumes").or_default() += traveller.moves as u64;
        traveller.delete();
    }
    becomes(|| api::list("Pod", &case.name, "").len(), 0);
    let mut bound: Vec<String> = soak.claims.iter().map(|claim| case.bound(claim)).collect();
    bound.sort();
    let attempts = || {
        api::list(
            "ConfigMap",
            "flexor-system",
            "labelSelector=flexor.dev/provisioning",
        )
        .len()
    };
    let storage = || (attempts(), soak.folders.stored(), case.volumes());
    becomes(storage, (0, bound.clone(), bound));
    soak.claims
        .iter()
        .for_each(|claim| api::delete(CLAIM, &case.name, claim));
    becomes(storage, (0, vec![], vec![]));
    becomes(secret_watches, "0");
    let [share, fuse, disk] = &soak.drivers;
    becomes(
        || (shares.stored(), api::list("FlexUse", "", "")),
        (vec![], vec![]),
    );
    assert!(!shares.home("deleted-in-use").exists());
    // The kubelet may still be unmounting for a pod that was deleted by force.
    becomes(|| NODE1.run("losetup --list").contains(&case.name), false);
    for (name, uid) in &soak.ended {
        let read = |image: &str| {
            let image = disk.home(&format!("{image}.img"));
            lab(&[
                "run",
                "debugfs",
                "-R",
                &format!("cat {name}"),
                image.to_str().unwrap(),
            ])
        };
        assert_eq!(
            [
                share.read(&format!("data/{name}")),
                fuse.read(&format!("data/{name}")),
                read(&format!("disk-{name}")),
                soak.local_disks.each_ref().map(|own| read(own)).concat(),
            ],
            [uid.as_str(); 4]
        );
    }
    for (node, at_rest) in NODES.into_iter().zip(at_rest) {
        becomes(
            || {
                (
                    node.mounts("/var/lib/flexor/"),
                    node.mounts("kubernetes.io~csi"),
                    node.records(""),
                )
            },
            (vec![], vec![], vec![]),
        );
        becomes(
            || {
                [
                    "/var/lib/flexor/pods",
                    "/var/lib/flexor/inline",
                    "/run/flexor/locks",
                    "/var/lib/flexor/disks",
                ]
                .map(|folder| node.list(folder).len())
            },
            [0; 4],
        );
        becomes(|| agent_resources(node), at_rest);
    }
    assert_eq!(places_containing(&case, &soak.canary), Vec::<String>::new());
    assert_search_finds_planted_secret(&case);
    let cycles = soak.ended.len() * (FLEX_VOLUMES.len() + LIVE_VOLUMES.len() + 3);
    print_uncaptured(&format!(
        "soak of {seconds} s with seed {seed}: {cycles} volume life cycles, {} edits, {moves} moves of held disks \
         with {synced} synced entries, {:?}",
        soak.edits, soak.done
    ));
}
