//! Runs the pages of the manual that install Flexor, or look at the whole cluster.

use super::{helm::Release, installs::wait_for_rollout, *};

const IMAGE: &str = concat!("registry.example/flexor:", env!("CARGO_PKG_VERSION"));

#[test]
fn install_with_kustomize_and_with_helm() {
    let case = Case::exclusive("install");
    // This takes the place of the build and the push.
    let built = IMAGE.replace("registry.example", "flexor.invalid");
    for node in NODES {
        node.run(&format!("ctr -n k8s.io images tag --force {built} {IMAGE}"));
    }
    let checkout = tempfile::tempdir().unwrap();
    let copy = format!("cp -r crds manifests charts {}", checkout.path().display());
    case.shell().run(&copy).unwrap();
    let shell = case.shell().in_folder(checkout.path());
    let runs_the_image = || {
        wait_for_rollout();
        let image = || NODE1.agent()["spec"]["containers"][0]["image"].take();
        becomes(image, IMAGE);
    };

    shell.run_block("docs/how-to/install.md", 1, "");
    runs_the_image();
    shell.run_console("docs/how-to/install.md");
    kubectl("delete clusterrolebinding flexor-view");
    shell.run_console("docs/how-to/upgrade.md");

    shell.run("kubectl delete -k manifests").unwrap();
    let release = Release("flexor-system");
    shell.run_block("docs/how-to/install.md", 2, "");
    runs_the_image();
    drop(release);
}
