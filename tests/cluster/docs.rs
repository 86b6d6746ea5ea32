//! Runs the pages of the manual that can share the cluster with other tests.

use crate::harness::*;

fn case() -> Case {
    Case::new("docs")
}

#[test]
fn getting_started() {
    case().shell().run_console("docs/getting-started.md");
}

#[test]
fn write_a_driver() {
    case().shell().run_console("docs/how-to/write-a-driver.md");
}

#[test]
fn run_a_flexvolume_driver() {
    case()
        .shell()
        .run_console("docs/how-to/run-a-flexvolume-driver.md");
}

#[test]
fn statefulset_storage() {
    case()
        .shell()
        .run_console("docs/how-to/statefulset-storage.md");
}

#[test]
fn update_files_live() {
    case()
        .shell()
        .run_console("docs/how-to/update-files-live.md");
}

#[test]
fn rotate_credentials() {
    case()
        .shell()
        .run_console("docs/how-to/rotate-credentials.md");
}

#[test]
fn roll_out_and_back() {
    case()
        .shell()
        .run_console("docs/how-to/roll-out-and-back.md");
}

#[test]
fn find_a_broken_volume() {
    case()
        .shell()
        .run_console("docs/how-to/find-a-broken-volume.md");
}

#[test]
fn the_grants_let_the_agents_read_one_secret_each() {
    let case = case();
    case.shell().run_console("docs/reference/drivers.md");
    case.shell().run_console("docs/reference/provisioning.md");
    let can_get = |secret: &str, namespace: &str| {
        let agent = "system:serviceaccount:flexor-system:flexor-agent";
        let command = format!("kubectl auth can-i get secret/{secret} -n {namespace} --as {agent}");
        case.shell().run(&command).is_ok()
    };
    for (secret, namespace) in [
        ("my-registry", "flexor-system"),
        ("array-login", &case.name),
    ] {
        becomes(
            || [secret, "other"].map(|name| can_get(name, namespace)),
            [true, false],
        );
    }
    kubectl("delete -n flexor-system role,rolebinding pull");
}

/// These examples need a registry, a download site or Argo CD, so the API server only validates them.
#[test]
fn the_examples_that_cannot_run_here_are_valid() {
    let case = case();
    for source in [
        "-f docs/examples/sources.yaml",
        "-f docs/examples/argocd-cm.yaml",
        "-k docs/examples/variants/live-only",
        "-k docs/examples/variants/driver-tools",
    ] {
        let applied = case
            .shell()
            .run(&format!("kubectl apply --dry-run=server {source}"));
        assert_has(&applied.unwrap(), "(server dry run)");
    }
}
