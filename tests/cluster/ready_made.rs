//! Has what the tests of the drivers in `manifests/drivers` share, and tests `flexor/glusterfs`.

use std::sync::Mutex;

use crate::{
    disruptive::Undo,
    harness::{drivers::claimed, *},
};

pub fn with_driver(case: Case, driver: &str) -> Case {
    static APPLYING: Mutex<()> = Mutex::new(());
    let _lock = APPLYING.lock();
    if driver == "rclone" {
        for node in NODES {
            node.run(&format!("ln -sfT {} /usr/local/bin/rclone", s3::RCLONE));
        }
    }
    kubectl(&format!(
        "apply -k {}/manifests/drivers",
        repository().display()
    ));
    kubectl(&format!(
        "wait --for=condition=Ready --timeout=2m flexdriver/flexor-{driver}"
    ));
    if ["git", "loop"].contains(&driver) {
        open_to_inline_volumes(&case);
    }
    case
}

pub fn open_to_inline_volumes(case: &Case) {
    case.shell()
        .run_block("docs/reference/ready-made-drivers.md", 0, "");
}

/// Applies a driver's example with these text replacements. Returns a function that runs commands
/// in the example's pod.
pub fn example(
    case: &Case,
    driver: &str,
    replacements: &[(&str, &str)],
) -> impl Fn(&str) -> String + use<> {
    let example =
        std::fs::read_to_string(repository().join(format!("docs/examples/drivers/{driver}.yaml")))
            .unwrap();
    let prefix = format!("{}-", case.name);
    let own = [("example-", &*prefix)]
        .into_iter()
        .chain(replacements.iter().copied())
        .fold(example, |text, (old, new)| text.replace(old, new));
    for object in own
        .split("---\n")
        .map(|document| serde_saphyr::from_str::<Value>(document).unwrap())
    {
        let (kind, name) = (text(&object["kind"]), text(&object["metadata"]["name"]));
        match object["metadata"]["namespace"].as_str() {
            Some(namespace) => api::create(namespace, object.clone()).unwrap(),
            None => case.create(&kind, &name, object.clone()),
        };
    }
    case.wait_for_pod(driver);
    let (namespace, pod) = (case.name.clone(), driver.to_owned());
    move |script| {
        lab(&[
            "kubectl", "exec", "-n", &namespace, &pod, "--", "sh", "-c", script,
        ])
    }
}

/// Runs `flexor check` on a node.
pub fn check(driver: &str, options: &str) -> Result<String, String> {
    let folder = repository().join("manifests/drivers");
    for file in [
        &format!("{driver}.sh"),
        "common.sh",
        "share.sh",
        "rclone-cache.sh",
        "drivers.yaml",
    ] {
        let text = std::fs::read_to_string(folder.join(file)).unwrap();
        assert!(!text.contains("${"), "Flux would substitute it");
    }
    NODE1.try_run(&format!(
        "TMPDIR=/run {} check {}/drivers.yaml --driver flexor/{driver} {options}",
        env!("CARGO_BIN_EXE_flexor"),
        folder.display()
    ))
}

#[track_caller]
pub fn assert_passes_check(driver: &str, options: &str) {
    assert_has(&check(driver, options).unwrap(), "passes.");
}

pub fn persistent(case: &Case, name: &str, driver: &str, options: Value, more: Value) -> Value {
    let attributes = merged(
        json!({"flexor.dev/driver": format!("flexor/{driver}")}),
        options,
    );
    claimed("data", &case.claim_with(name, attributes, "320Mi", more))
}

pub fn inline(driver: &str, options: Value) -> Value {
    let attributes = merged(
        json!({"flexor.dev/driver": format!("flexor/{driver}")}),
        options,
    );
    volume(
        "data",
        "csi",
        json!({"driver": "flex.flexor.dev", "volumeAttributes": attributes}),
    )
}

/// Creates a pod for each volume. Checks that the pod gets an event with the expected cause, and
/// leaves nothing behind when it is deleted.
pub fn assert_all_refused(case: &Case, faults: Vec<(Value, &str)>) {
    assert_all_refused_on(NODE1, case, faults);
}

pub fn assert_all_refused_on(node: Node, case: &Case, faults: Vec<(Value, &str)>) {
    let launch = |(n, (volume, cause))| {
        (
            case.launch(&format!("bad{n}"), node, &[volume], json!({})),
            cause,
        )
    };
    let pods: Vec<_> = faults.into_iter().enumerate().map(launch).collect();
    for (pod, cause) in &pods {
        pod.event(cause);
        api::delete("Pod", &case.name, &pod.name);
    }
    pods.into_iter().for_each(|(pod, _)| pod.delete());
}

/// Serves `git://10.96.1.2/site.git` until the result is dropped.
pub fn serve_git(case: &Case) -> Undo {
    let root = format!("/srv/shared/{}", case.name);
    let start = format!("git init -qb main {root}/site.git; cd {root}/site.git; git config user.name test; git config user.email test@example.com
         commit() {{ echo $1 >page; git add page; git commit -qm $1; }}
         commit first; commit second; git checkout -qb draft; commit third; git checkout -q main
         timeout 600 git daemon --export-all --base-path={root} --port=9418 --reuseaddr >/dev/null 2>&1 & echo $! >{root}/pid");
    let server = Undo::after(NODE2, &start, &format!("kill $(cat {root}/pid)"));
    until(
        || NODE2.try_run("git ls-remote git://10.96.1.2/site.git"),
        Result::is_ok,
    )
    .unwrap();
    server
}

/// Serves a GlusterFS volume with the case's name until the result is dropped.
pub fn serve_glusterfs(case: &Case) -> Undo {
    let name = &case.name;
    let server = Undo::after(
        NODE2,
        "systemctl is-active -q glusterd || systemd-run --quiet --unit glusterd --property DefaultDependencies=no glusterd --no-daemon",
        "systemctl stop glusterd",
    );
    becomes(|| NODE2.try_run("gluster volume list").is_ok(), true);
    NODE2.run(&format!(
        "gluster volume create {name} 10.96.1.2:/srv/node/{name} force; gluster volume start {name}"
    ));
    server
}

#[test]
fn glusterfs_mounts_from_the_first_server_that_answers() {
    let case = with_driver(Case::new("gluster"), "glusterfs");
    let name = &case.name;
    let _server = serve_glusterfs(&case);
    example(
        &case,
        "glusterfs",
        &[
            ("gluster1.example,gluster2.example", "127.0.0.2, 10.96.1.2"),
            ("volume: media", &format!("volume: {name}")),
            (
                "spec:\n  terminationG",
                "spec:\n  nodeName: node1\n  terminationG",
            ),
        ],
    )("echo shared >/data/file");
    assert_passes_check(
        "glusterfs",
        &format!("-o servers=10.96.1.2 -o volume={name}"),
    );
    let with = |pv, more, spec| {
        persistent(
            &case,
            pv,
            "glusterfs",
            merged(json!({"servers": "10.96.1.2", "volume": name}), more),
            spec,
        )
    };
    let reader = case.run(
        "reader",
        NODE2,
        &[with("ro", json!({}), json!({"csi": {"readOnly": true}}))],
    );
    reader.shows("/data/file", "shared");
    assert_has(
        &reader.try_exec("touch /data/new").unwrap_err(),
        "Read-only",
    );
    assert_all_refused(
        &case,
        vec![
            (
                with("absent", json!({"volume": "absent"}), json!({})),
                "cannot mount the volume absent from 10.96.1.2: ",
            ),
            (
                with("away", json!({"servers": "127.0.0.2"}), json!({})),
                "from 127.0.0.2: ",
            ),
        ],
    );
    case.delete("Pod", "glusterfs");
    reader.delete();
    assert_eq!(NODE1.run("ls /var/log/glusterfs | grep flexor- || :"), "");
}
