//! Runs the pages of the manual that install Flexor, or look at the whole cluster.

use super::{helm::Release, installs::wait_for_rollout, *};

const IMAGE: &str = concat!("registry.example/flexor:", env!("CARGO_PKG_VERSION"));

#[test]
fn install_from_a_releases_files_with_kubectl_and_with_helm() {
    let case = Case::exclusive("install");
    // This takes the place of the build and the push.
    let built = IMAGE.replace("registry.example", "flexor.invalid");
    for node in NODES {
        node.run(&format!("ctr -n k8s.io images tag --force {built} {IMAGE}"));
    }
    let dist = tempfile::tempdir().unwrap();
    let build = format!(
        "FLEXOR_REGISTRY=registry.example FLEXOR_DIST={} scripts/release files",
        dist.path().display()
    );
    case.shell().run(&build).unwrap();
    let shell = case.shell().in_folder(dist.path());
    shell.run("sha256sum --check SHA256SUMS").unwrap();
    let runs_the_image = || {
        wait_for_rollout();
        let image = || NODE1.agent()["spec"]["containers"][0]["image"].take();
        becomes(image, IMAGE);
    };

    shell.run_block("docs/how-to/install.md", 1, "");
    runs_the_image();
    kubectl("wait --for=condition=Ready --timeout=2m flexdriver/flexor-local");
    // The lab's nodes lack the tools of some.
    shell.run("kubectl delete -f drivers.yaml").unwrap();
    shell.run_console("docs/how-to/install.md");
    kubectl("delete clusterrolebinding flexor-view");
    case.shell().run_console("docs/how-to/upgrade.md");

    shell.run("kubectl delete -f install.yaml").unwrap();
    let release = Release("flexor-system");
    shell.run_block("docs/how-to/install.md", 2, "");
    runs_the_image();
    drop(release);
}
