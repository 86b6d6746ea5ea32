//! Runs drivers on a node that has no shell and no tools. `scripts/test bare` makes the first node so.

use std::fs;

use crate::{
    disks::{grow, mebibytes, run_raw},
    disruptive::Undo,
    harness::*,
    rclone_driver::bucket,
    ready_made::{inline, open_to_inline_volumes, persistent, serve_git, serve_glusterfs},
};

const TOOLS: &str = concat!("flexor.invalid/driver-tools:", env!("CARGO_PKG_VERSION"));

fn bare_case(name: &str) -> Case {
    let kubelet = NODE1.read("/run/kubelet.pid").unwrap();
    let environment = NODE1
        .read(&format!("/proc/{}/environ", kubelet.trim()))
        .unwrap();
    let path = environment
        .split('\0')
        .find_map(|entry| entry.strip_prefix("PATH="))
        .unwrap();
    for folder in path
        .split(':')
        .chain(["/bin", "/sbin", "/usr/bin", "/usr/sbin"])
    {
        let found = NODE1.list(folder);
        assert!(
            ["sh", "jq", "mount", "mkfs.ext4", "blkid"]
                .iter()
                .all(|tool| !found.contains(&tool.to_string())),
            "{folder}"
        );
    }
    Case::new(name)
}

fn load_tools() {
    static LOADED: std::sync::Once = std::sync::Once::new();
    let archive = repository().join("target/driver-tools-image.tar");
    LOADED.call_once(|| {
        drop(NODE1.run(&format!(
            "ctr --namespace k8s.io images import {}",
            archive.display()
        )))
    });
}

fn on_first_node() -> Value {
    json!({"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": NODE1.name}}})
}

fn example_spec(file: &str) -> Value {
    let text = fs::read_to_string(repository().join("docs/examples").join(file)).unwrap();
    serde_saphyr::from_str::<Value>(&text).unwrap()["spec"].take()
}

#[test]
fn a_driver_with_a_root_works_and_says_what_is_missing_without_its_root() {
    let case = bare_case("readme");
    let spec = merged(
        example_spec("greeting.yaml"),
        json!({"driver": format!("{}/scratch", case.name)}),
    );
    let driver = case
        .declare_commands("scratch", spec["commands"].clone(), spec)
        .ready();
    let volumes = [
        driver.inline("csi", json!({})),
        driver.native("native", json!({"greeting": "hi"})),
    ];
    let pod = case.run("user", NODE1, &volumes);
    pod.shows("/csi/greeting /native/greeting", "hello\nhi");
    driver.edit(json!({"root": null}));
    assert_has(
        &driver.message("ShellMissing"),
        "On node1: the node has no sh",
    );
    pod.delete();
}

#[test]
fn an_unmodified_flex_driver_gets_jq_from_its_root() {
    let case = bare_case("netrc");
    load_tools();
    let script = fs::read_to_string(repository().join("docs/examples/netrc/netrc.sh")).unwrap();
    let spec = merged(
        on_first_node(),
        json!({"root": {"image": TOOLS}, "requires": ["jq", "mount.cifs"]}),
    );
    let driver = case.declare("netrc", &script, spec).ready();
    case.secret("login", json!({"user": "ci", "password": "example"}));
    let volume = merged(
        driver.inline("home", json!({"host": "a"})),
        json!({"csi": {"nodePublishSecretRef": {"name": "login"}}}),
    );
    let pod = case.run("user", NODE1, &[volume]);
    pod.shows("/home/.netrc", "machine a login ci password example");
    pod.delete();
}

#[test]
fn the_ready_made_drivers_work_with_the_driver_tools_component() {
    let case = bare_case("tools");
    load_tools();
    let overlay = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::os::unix::fs::symlink(repository().join("manifests"), overlay.path().join("base"))
        .unwrap();
    NODE1.run(&format!(
        "ctr --namespace k8s.io images tag --force {TOOLS} lab.local/renamed:1"
    ));
    let only_first = json!([{"op": "add", "path": "/spec/nodeSelector", "value": on_first_node()["nodeSelector"]}]);
    let kustomization = json!({
        "resources": ["base/drivers"],
        "components": ["base/components/driver-tools"],
        "images": [{"name": "flexor.invalid/driver-tools", "newName": "lab.local/renamed", "newTag": "1"}],
        "patches": [{"target": {"kind": "FlexDriver"}, "patch": only_first.to_string()}],
    });
    fs::write(
        overlay.path().join("kustomization.yaml"),
        kustomization.to_string(),
    )
    .unwrap();
    kubectl(&format!("apply -k {}", overlay.path().display()));
    assert_eq!(
        case.get("FlexDriver", "flexor-git")["spec"]["root"]["image"],
        "lab.local/renamed:1"
    );
    kubectl(
        "wait --for=condition=Ready --timeout=5m flexdriver flexor-git flexor-glusterfs flexor-loop flexor-block flexor-nfs flexor-smb flexor-rclone",
    );

    open_to_inline_volumes(&case);
    let (_git, _glusterfs) = (serve_git(&case), serve_glusterfs(&case));
    let _disk = Undo::after(
        NODE1,
        "mkdir -p /dev/disk/by-id; truncate -s 8M /srv/node/disk; ln -sf $(losetup --find --show /srv/node/disk) /dev/disk/by-id/google-pd",
        "losetup -d /dev/disk/by-id/google-pd",
    );
    let named = |name, volume| merged(volume, json!({"name": name}));
    let loop_volume = |name, more| {
        named(
            name,
            persistent(&case, name, "loop", json!({"size": "320Mi"}), more),
        )
    };
    let shared = named("shared", inline("loop", json!({"size": "8M"})));
    let volumes = [
        named(
            "git",
            inline("git", json!({"repository": "git://10.96.1.2/site.git"})),
        ),
        named(
            "gluster",
            persistent(
                &case,
                "gluster",
                "glusterfs",
                json!({"servers": "10.96.1.2", "volume": case.name}),
                json!({}),
            ),
        ),
        named(
            "block",
            persistent(&case, "block", "block", json!({"gcePD": "pd"}), json!({})),
        ),
        loop_volume("xfs", json!({"csi": {"fsType": "xfs"}})),
        shared.clone(),
    ];
    loop_volume("raw", json!({"volumeMode": "Block"}));
    let (pod, raw) = (
        case.launch("user", NODE1, &volumes, json!({})),
        run_raw(&case, "raw", &format!("{}-raw", case.name), false),
    );
    let pod = pod.running();
    pod.shows("/git/site/page", "second");
    pod.exec("for volume in gluster block xfs shared; do echo $volume >/$volume/file; done");
    raw.exec("echo raw >/dev/disk");
    grow(&case, &pod, &format!("{}-xfs", case.name), "640Mi");
    assert!(mebibytes(&pod, "/xfs") > 500);

    let server = s3::S3Server::new(servers::ADDRESS);
    let media = bucket(
        &case,
        "media",
        "store:my-bucket/media",
        server.config(""),
        json!({"mountOptions": [format!("endpoint=http://{}", server.address)]}),
    );
    let as_user = json!({"spec": {"securityContext": {"runAsUser": 1000}}});
    let healed = case.launch("healed", NODE1, &[media], as_user).running();
    NODE1.run(&format!("pkill -KILL -f '^rclone mount.*{}'", healed.uid));
    healed.event("VolumeHealed");
    healed.shows("/data/file", "static");
    healed.exec("echo written >/data/new");

    // Two volumes of one image have to share a loop device, or each would have a cache of its own.
    let second = case.run("second", NODE1, &volumes[1..]);
    assert_eq!(second.exec("cat /*/file"), "block\ngluster\nshared\nxfs");
    api::delete("Pod", &case.name, "");
    [pod, raw, second, healed].into_iter().for_each(Pod::delete);
    becomes(
        || NODE1.list("/var/lib/flexor-loop/attached"),
        Vec::<String>::new(),
    );
    assert_eq!(NODE1.list("/var/lib/flexor-git"), Vec::<String>::new());
    NODE1.run(&format!(
        "e2fsck -fn /var/lib/flexor-loop/images/{}/shared.img",
        case.name
    ));
}
