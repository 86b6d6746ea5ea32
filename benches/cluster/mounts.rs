//! Measures how the agent's work for one flex volume grows with the number of mounts on the node.

use crate::{
    harness::{drivers::Driver, *},
    row, usage,
};

const CSI_DRIVER: &str = "flex.flexor.dev";
const MOUNTS: [usize; 2] = [10, 1000];
const ROUNDS: usize = 3;
const CYCLES: usize = 200;
const FOLDER: &str = "/run/other-pods";

pub fn run() {
    let case = Case::exclusive("mounts");
    // With a source and a target, `mount` does not read the mount table. So any growth is Flexor's.
    let script = r#"#!/bin/sh
case $1 in
  mount) mount -t tmpfs tmpfs "$2" ;;
  unmount) echo '{"status": "Not supported"}'; exit 1 ;;
esac && echo '{"status": "Success", "capabilities": {"attach": false}}'
"#;
    let bind = json!({"mount": r#"mount --bind /srv "$FLEXOR_DIR""#});
    let (tmpfs, image) = (
        json!({"mount": r#"mount -t tmpfs tmpfs "$FLEXOR_DIR""#}),
        case.root_image("small", "", "sh mount umount"),
    );
    let drivers = [
        (
            "a FlexVolume driver",
            case.declare("flex", script, json!({})),
        ),
        ("commands", case.declare_commands("bind", bind, json!({}))),
        (
            "commands in a root",
            case.declare_commands("root", tmpfs, json!({"root": {"image": image}})),
        ),
    ]
    .map(|(name, driver)| (name, driver.ready()));
    let pod = case.run("pod", NODE1, &[]);
    // Returns the CPU seconds, the bytes read, and the seconds in publishes.
    let measure = |driver: &Driver| {
        let attributes =
            json!({"flexor.dev/driver": driver.name, "csi.storage.k8s.io/ephemeral": "true"});
        let request = grpc::request(&pod, "data", attributes);
        let (cpu, bytes) = (usage::cpu_seconds(), usage::bytes_read());
        let mut publishing = 0.0;
        for _ in 0..CYCLES {
            let began = std::time::Instant::now();
            grpc::publish(NODE1, CSI_DRIVER, &request).unwrap();
            publishing += began.elapsed().as_secs_f64();
            grpc::unpublish(NODE1, CSI_DRIVER, &request).unwrap();
        }
        (
            usage::cpu_seconds() - cpu,
            usage::bytes_read() - bytes,
            publishing,
        )
    };
    let (mut totals, mut table_sizes) = ([[(0.0, 0.0, 0.0); 2]; 3], [0.0; 2]);
    // The two sizes take turns, so that a change in the machine's speed affects both.
    for _ in 0..ROUNDS {
        for (size, count) in MOUNTS.into_iter().enumerate() {
            add_mounts(count);
            table_sizes[size] = NODE1.run("cat /proc/self/mountinfo").len() as f64;
            for (total, (_, driver)) in totals.iter_mut().zip(&drivers) {
                let (cpu, bytes, time) = measure(driver);
                total[size] = (
                    total[size].0 + cpu,
                    total[size].1 + bytes,
                    total[size].2 + time,
                );
            }
            NODE1.run(&format!("umount --lazy {FOLDER}"));
        }
    }
    let (own, cycles) = (NODE1.mounts("").len(), (ROUNDS * CYCLES) as f64);
    for ((name, _), total) in drivers.iter().zip(totals) {
        let [few, many] = total.map(|(.., seconds)| 1000.0 * seconds / cycles);
        row(
            format!("A publish through {name}"),
            format!("{few:.1} and {many:.1} ms: {:.2} times", many / few),
        );
        let [few, many] = total.map(|(seconds, ..)| 1000.0 * seconds / cycles);
        let reads = (total[1].1 - total[0].1) / cycles / (table_sizes[1] - table_sizes[0]);
        row(
            format!(
                "CPU for a publish and an unpublish through {name}, with {own} mounts and {MOUNTS:?} more"
            ),
            format!(
                "{few:.1} and {many:.1} ms: {:.2} times, with {reads:.1} reads of the whole mount table",
                many / few
            ),
        );
    }
}

/// Mounts that many filesystems, on paths as long as the kubelet's.
fn add_mounts(count: usize) {
    NODE1.run(&format!(
        "mkdir -p {FOLDER}; mount -t tmpfs --make-private tmpfs {FOLDER}
        for number in $(seq -f %036g {count}); do
          point={FOLDER}/$number/volumes/kubernetes.io~projected/kube-api-access
          mkdir -p $point; mount -t tmpfs tmpfs $point
        done"
    ));
}
