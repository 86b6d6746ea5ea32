//! Measures a publish through commands and in a root, beside the same through the FlexVolume protocol.

use std::time::Instant;

use crate::{
    harness::{drivers::Driver, *},
    percentile, row, starts, usage,
};

const CSI_DRIVER: &str = "flex.flexor.dev";
const ROUNDS: usize = 300;

pub fn run() {
    let case = Case::exclusive("commands");
    let in_root = |image| json!({"root": {"image": image}});
    // The root has the node's own shell and `mount`, so that only the root makes the difference.
    let image = case.root_image("small", "", "sh mount umount");
    let mount = json!({"mount": r#"mount -t tmpfs tmpfs "$FLEXOR_DIR""#});
    let both = merged(mount.clone(), json!({"unmount": r#"umount "$FLEXOR_DIR""#}));
    let drivers = [
        (
            "the FlexVolume protocol",
            case.declare("flex", starts::DRIVER, json!({})),
        ),
        (
            "commands: mount",
            case.declare_commands("mount", mount.clone(), json!({})),
        ),
        (
            "commands: mount and unmount",
            case.declare_commands("both", both, json!({})),
        ),
        (
            "commands: mount, in a root",
            case.declare_commands("root", mount.clone(), in_root(image)),
        ),
    ]
    .map(|(name, driver)| (name, driver.ready()));
    for node in NODES {
        let pod = case.run(node.name, node, &[]);
        let time = |driver: &Driver| {
            let attributes =
                json!({"flexor.dev/driver": driver.name, "csi.storage.k8s.io/ephemeral": "true"});
            let (request, began) = (grpc::request(&pod, "data", attributes), Instant::now());
            grpc::publish(node, CSI_DRIVER, &request).unwrap();
            let took = began.elapsed();
            grpc::unpublish(node, CSI_DRIVER, &request).unwrap();
            took
        };
        // The drivers take turns, so that a change in the machine's speed affects all of them equally.
        let rounds: Vec<_> = (0..ROUNDS)
            .map(|_| drivers.each_ref().map(|(_, driver)| time(driver)))
            .collect();
        let median = |index: usize| {
            percentile(
                &rounds.iter().map(|round| round[index]).collect::<Vec<_>>(),
                50,
            )
        };
        for (index, (name, _)) in drivers.iter().enumerate() {
            let ratio = median(index).div_duration_f64(median(0));
            row(
                format!("A publish on {} through {name}", node.name),
                format!("p50 {:.1?}, {ratio:.2} times the first", median(index)),
            );
        }
    }

    let large = case.root_image(
        "large",
        "for part in $(seq 200); do head -c 1M /dev/urandom >$part; done",
        "sh mount",
    );
    NODE1.replace_agent();
    usage::reset_peak_memory();
    let began = Instant::now();
    case.declare_commands("large", mount, in_root(large))
        .ready();
    let took = began.elapsed();
    row(
        "A root of 200 MiB, until Ready on two nodes",
        format!("{took:.1?}; the agent's peak RSS {}", usage::peak_memory()),
    );
}
