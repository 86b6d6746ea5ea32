//! Measures provisioning with the README's driver, beside provisioners that do nothing but the API writes.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use flexor_api::{Action, FlexTask, FlexTaskSpec};
use kube::{ResourceExt, api::DynamicObject};

use crate::{
    changes::Changes,
    harness::{claims::*, *},
    in_parallel, percentile, row,
};

const SINGLE_ROUNDS: usize = 100;
const BURST: usize = 200;
const BURST_ROUNDS: usize = 2;
/// The provisioner that creates the PersistentVolume the moment it sees the claim.
pub const FLOOR: &str = "floor.example";
/// The provisioner that first makes the same writes as Flexor, and runs the same command.
const SAME_WORK: &str = "same-work.example";

/// Installs the README's driver, and returns its `provision` command.
fn install_example(case: &Case) -> String {
    let example = std::fs::read_to_string(repository().join("docs/examples/scratch.yaml")).unwrap();
    let yaml = example.split("---\n").next().unwrap();
    let driver = case.create(
        "FlexDriver",
        "scratch",
        serde_saphyr::from_str(yaml).unwrap(),
    );
    kubectl("wait --for=condition=Ready flexdriver/scratch");
    text(&driver["spec"]["commands"]["provision"])
}

/// Plays both bare provisioners. They make `hostPath` volumes on node1.
pub fn serve_claims(mut claims: Changes, command: &str, record_namespace: &str) {
    let mut served = HashSet::new();
    loop {
        let provisioner = |claim: &DynamicObject| {
            claim
                .annotations()
                .get("volume.kubernetes.io/storage-provisioner")
                .cloned()
        };
        let claim = claims
            .next_where(|claim| provisioner(claim).is_some_and(|name| name.ends_with(".example")));
        if !served.insert(claim.uid()) {
            continue;
        }
        let (name, spec) = (
            format!("bare-{}", claim.uid().unwrap()),
            &claim.data["spec"],
        );
        let requirement = json!({"key": HOSTNAME, "operator": "In", "values": [NODE1.name]});
        let volume = json!({"kind": "PersistentVolume", "metadata": {"name": name}, "spec": {
            "accessModes": spec["accessModes"],
            "capacity": spec["resources"]["requests"],
            "storageClassName": spec["storageClassName"],
            "claimRef": {"namespace": claim.namespace(), "name": claim.name_any(), "uid": claim.uid()},
            "hostPath": {"path": format!("/srv/scratch/{name}")},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [requirement]}]}},
        }});
        if provisioner(&claim).unwrap() == SAME_WORK {
            let record = json!({"kind": "ConfigMap", "metadata": {"name": name}, "data": {"persistentVolume": volume.to_string()}});
            api::create(record_namespace, record).unwrap();
            let mark = json!({"metadata": {"annotations": {"mark": "true"}}});
            api::patch("ConfigMap", record_namespace, &name, mark.clone()).unwrap();
            // No agent and no controller takes this task.
            let task = FlexTaskSpec::new(SAME_WORK, Action::Provision, Default::default());
            api::create("", json!(FlexTask::new(&name, task))).unwrap();
            api::patch("FlexTask", "", &name, mark).unwrap();
            let command = command.replace("/srv/", &format!("{}/", NODE1.path("/srv").display()));
            assert!(
                std::process::Command::new("sh")
                    .args(["-euc", &command])
                    .env("FLEXOR_VOLUME", &name)
                    .status()
                    .unwrap()
                    .success()
            );
            let status = json!({"status": {"phase": "Succeeded"}});
            api::patch("FlexTask", "", &format!("{name}/status"), status).unwrap();
        } else {
            std::fs::create_dir_all(NODE1.path(&format!("/srv/scratch/{name}"))).unwrap();
        }
        api::create("", volume).unwrap();
    }
}

/// Deletes all claims and volumes, and waits until the cluster is quiet again.
pub fn clear(case: &Case) {
    api::delete(CLAIM, &case.name, "");
    api::delete("FlexTask", "", "?labelSelector=!flexor.dev/node");
    let left = || {
        let volumes = api::list("PersistentVolume", "", "");
        for volume in volumes.iter().filter(|volume| {
            text(&volume["metadata"]["name"]).starts_with("bare-")
                && volume["status"]["phase"] == "Released"
        }) {
            api::delete("PersistentVolume", "", &text(&volume["metadata"]["name"]));
        }
        volumes.len()
    };
    while left() > 0 {
        std::thread::sleep(Duration::from_millis(500));
    }
}

/// Returns the times of each class. The classes take turns, so that a change in the machine's speed affects all.
pub fn in_turns<T>(
    rounds: usize,
    classes: &[String],
    mut time: impl FnMut(&str, &str) -> T,
) -> Vec<Vec<T>> {
    let mut times = Vec::from_iter(classes.iter().map(|_| vec![]));
    for round in 0..rounds {
        for (index, class) in classes.iter().enumerate() {
            times[index].push(time(&format!("r{round}-{index}"), class));
        }
    }
    times
}

pub fn run() {
    let case = Case::exclusive("claims");
    let (command, namespace, claims) = (
        install_example(&case),
        case.name.clone(),
        Changes::of("", CLAIM),
    );
    std::thread::spawn(move || serve_claims(claims, &command, &namespace));
    let class = |name: &str, provisioner: &str, more: Value| {
        case.class(
            name,
            "example/scratch",
            merged(json!({"provisioner": provisioner}), more),
        )
    };
    let [floor, same_work, flexor] = [
        ("floor", FLOOR),
        ("same", SAME_WORK),
        ("flexor", "flex.flexor.dev"),
    ]
    .map(|(name, provisioner)| class(name, provisioner, at_once_on(NODE1)));
    one_claim(&case, &[floor.clone(), same_work, flexor.clone()]);
    many_claims(&case, &[floor, flexor]);
}

fn one_claim(case: &Case, classes: &[String; 3]) {
    let mut volumes = Changes::of("", "PersistentVolume");
    let times = in_turns(SINGLE_ROUNDS, classes, |name, class| {
        let began = Instant::now();
        case.request(name, class, "1Mi", json!({}));
        volumes.next_where(|volume| volume.data["spec"]["claimRef"]["name"] == name);
        let took = began.elapsed();
        case.bound(name);
        // kube-controller-manager makes 20 requests a second, and must not have a queue at the next claim.
        std::thread::sleep(Duration::from_millis(400));
        took
    });
    let [floor, same_work, flexor] = [0, 1, 2].map(|index| percentile(&times[index], 50));
    let ratio = flexor.div_duration_f64(same_work);
    row(
        "One claim, until its PersistentVolume exists",
        format!(
            "p50 {flexor:.1?}: {ratio:.2} times the same writes and command run bare ({same_work:.1?}; the floor is {floor:.1?})"
        ),
    );
    clear(case);
}

fn many_claims(case: &Case, classes: &[String; 2]) {
    let times = in_turns(BURST_ROUNDS, classes, |_, class| {
        let (mut claims, mut bound, began) =
            (Changes::of("", CLAIM), HashSet::new(), Instant::now());
        in_parallel(8, BURST, |number| {
            case.request(&number.to_string(), class, "1Mi", json!({}))
        });
        while bound.len() < BURST {
            bound.insert(
                claims
                    .next_where(|claim| claim.data["status"]["phase"] == "Bound")
                    .name_any(),
            );
        }
        let took = began.elapsed();
        clear(case);
        took
    });
    let [floor, flexor] =
        [0, 1].map(|index| times[index].iter().sum::<Duration>() / BURST_ROUNDS as u32);
    let ratio = flexor.div_duration_f64(floor);
    row(
        format!("{BURST} claims at once, until all are Bound"),
        format!("{flexor:.1?}: {ratio:.2} times the floor ({floor:.1?})"),
    );
}
