//! Tests drivers that run in an image of their own.

use crate::harness::{drivers::*, *};

const TMPFS: &str = r#"mount -t tmpfs tmpfs "$FLEXOR_DIR""#;

fn in_root(image: &str) -> Value {
    json!({"root": {"image": image}, "nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node1"}}})
}

/// Returns the folders in which the first node has unpacked the image.
fn copies_of(image: &str) -> Vec<String> {
    let mut copies = NODE1.list("/var/lib/flexor/roots");
    copies.retain(|digest| {
        NODE1.read(&format!("/var/lib/flexor/roots/{digest}/fs/name")) == Some(format!("{image}\n"))
    });
    copies
}

fn root_pods(driver: &Driver) -> Vec<Value> {
    let mut pods = api::list(
        "Pod",
        "flexor-system",
        "labelSelector=app.kubernetes.io/name=flexor-root",
    );
    pods.retain(|pod| pod["metadata"]["ownerReferences"][0]["name"] == driver.resource);
    pods
}

#[test]
fn a_call_sees_the_image_and_the_host_and_the_image_lives_as_long_as_its_users() {
    let case = Case::new("root");
    let setup = "mkdir -p opt/bin; printf '#!/bin/sh\\necho own' >opt/tool; chmod +x opt/tool; ln -s /opt/tool opt/bin/only-here";
    let [image, next] = ["first", "next"].map(|name| case.root_image(name, setup, "busybox"));
    let mount = format!(
        r#"{TMPFS}; exec >"$FLEXOR_DIR/seen"
        echo "$GREETING, $(only-here), $(helper), $(cat /run/shared), $(id -u), ${{KUBERNETES_PORT-}}$FLEXOR_HOST"
        for file in /new /var/lib/new /tmp/new "$FLEXOR_STATE/new"; do touch "$file" 2>/dev/null && echo writable || echo read-only; done
        cat /host/etc/hostname /etc/resolv.conf "$FLEXOR_SECRETS/key"; ls /dev/fuse /proc/1/mountinfo; ls /sys/class/net | grep -x eth0"#
    );
    let commands = json!({"probe": "echo probed >/run/shared", "mount": mount, "unmount": "cat /name >/host@HOME@/unmounted-by"});
    let more = json!({"requires": ["only-here"], "files": [{"name": "helper", "source": {"script": "#!/bin/sh\necho helped"}}]});
    let driver = case
        .declare_commands("own", commands, merged(in_root(&image), more))
        .ready();
    let other = case
        .declare_commands("other", json!({"mount": TMPFS}), in_root(&image))
        .ready();
    let [copy] = &copies_of(&image)[..] else {
        panic!("{:?}", copies_of(&image))
    };
    let reports = items(&case.get("FlexNode", NODE1.name)["status"]["drivers"]);
    let report = reports
        .iter()
        .find(|report| report["name"] == driver.resource)
        .unwrap();
    assert_eq!(text(&report["rootDigest"]).replace(':', "-"), *copy);
    becomes(|| root_pods(&driver).len() + root_pods(&other).len(), 0);

    case.secret("login", json!({"key": "value\n"}));
    let volume = merged(
        driver.inline("data", json!({})),
        json!({"csi": {"nodePublishSecretRef": {"name": "login"}}}),
    );
    let pod = case.run("user", NODE1, &[volume]);
    assert_eq!(
        pod.exec("cat /data/seen"),
        "from the image, own, helped, probed, 0, /host\nread-only\nread-only\nwritable\nwritable\n\
         node1\nnameserver 127.0.0.1\nvalue\n/dev/fuse\n/proc/1/mountinfo\neth0"
    );

    // The volume keeps its root when the runtime drops the image, and when every driver has left it.
    NODE1.run(&format!("ctr --namespace k8s.io images rm --sync {image}"));
    case.delete("FlexDriver", &other.resource);
    driver.edit(json!({"root": {"image": next}}));
    let driver = driver.ready();
    pod.delete();
    assert_eq!(driver.read("unmounted-by"), image);
    becomes(|| copies_of(&image).len(), 0);
    let mount_points = format!("/run/flexor/roots/{}/flexor", driver.folder());
    assert_eq!(NODE1.list(&mount_points), Vec::<String>::new());

    // A root that someone has removed is fetched again.
    NODE1.run(&format!(
        "rm -r /var/lib/flexor/roots/{}",
        copies_of(&next)[0]
    ));
    becomes(|| copies_of(&next).len(), 1);
    case.delete("FlexDriver", &driver.resource);
    assert_eq!(copies_of(&next).len(), 0);
}

#[test]
fn an_image_that_cannot_work_is_named_in_the_status() {
    let case = Case::new("bad-root");
    // The two bytes at this offset of an ELF file name its architecture, here s390x.
    let foreign = r"cp bin/busybox shell; mv shell bin/sh; printf '\026\000' | dd of=bin/sh bs=1 seek=18 conv=notrunc 2>/dev/null";
    let usual = case.root_image("usual", "", "busybox");
    let drivers = [
        (
            "absent",
            "127.0.0.1:1/absent:1".to_owned(),
            json!({}),
            "RootPullFailed",
            "127.0.0.1:1/absent:1 cannot be pulled",
        ),
        (
            "foreign",
            case.root_image("foreign", foreign, "busybox"),
            json!({}),
            "WrongArchitecture",
            "another architecture (s390x)",
        ),
        (
            "no-shell",
            case.root_image("no-shell", "", ""),
            json!({}),
            "ShellMissing",
            "the root image has no sh",
        ),
        (
            "lacking",
            usual,
            json!({"requires": ["jq"]}),
            "RequiredCommandMissing",
            "the root image lacks the required command jq",
        ),
    ]
    .map(|(name, image, more, reason, cause)| {
        (
            case.declare_commands(name, json!({"mount": TMPFS}), merged(in_root(&image), more)),
            reason,
            cause,
        )
    });
    for (driver, reason, cause) in &drivers {
        assert_has(&driver.message(reason), cause);
        case.delete("FlexDriver", &driver.resource);
        becomes(|| root_pods(driver).len(), 0);
    }
}

#[test]
fn a_private_image_is_pulled_with_its_pull_secret() {
    let case = Case::new("pull-root");
    let (local, folder) = (
        case.root_image("private", "", "busybox"),
        format!("/srv/node/{}", case.name),
    );
    // containerd speaks plain HTTP only to a registry on the node's loopback.
    let (registry, image) = ("127.0.0.1:5055", format!("127.0.0.1:5055/{}:1", case.name));
    let config = json!({
        "version": 0.1, "http": {"addr": registry}, "storage": {"filesystem": {"rootdirectory": folder}},
        "auth": {"htpasswd": {"realm": "test", "path": "users"}},
    });
    let _registry = crate::disruptive::Undo::after(
        NODE1,
        &format!("mkdir {folder}; cd {folder}; htpasswd -Bbc users robot s3cret 2>/dev/null; echo '{config}' >config
                  docker-registry serve config >/dev/null 2>&1 & echo $! >pid"),
        &format!("kill $(cat {folder}/pid)"),
    );
    let push = format!(
        "ctr --namespace k8s.io images push --plain-http --user robot:s3cret {image} {local}"
    );
    until(|| NODE1.try_run(&push), Result::is_ok).unwrap();

    let driver = case.declare_commands("private", json!({"mount": TMPFS}), in_root(&image));
    driver.reports("RootPullFailed");
    kubectl(&format!(
        "create secret docker-registry {} -n flexor-system --docker-server={registry} --docker-username=robot --docker-password=s3cret",
        case.name
    ));
    driver.edit(json!({"root": {"pullSecret": case.name}}));
    driver.ready();
    api::delete("Secret", "flexor-system", &case.name);
}

#[test]
fn a_daemon_in_a_root_keeps_no_other_volumes_filesystem_alive() {
    let case = Case::new("root-fuse");
    let image = case.root_image("fuse", "", "busybox bindfs");
    let mount = r#"echo $$ >/host@HOME@/pid; exec bindfs -f /host@HOME@ "$FLEXOR_DIR""#;
    let fuse = case
        .declare_commands("fuse", json!({"mount": mount}), in_root(&image))
        .ready();
    let disk = case.install("disk", "", DISK);
    let run = |name: &str| case.run(name, NODE1, &[disk.inline(name, json!({"size": "8M"}))]);
    let earlier = run("earlier");
    let user = case.run("user", NODE1, &[fuse.inline("data", json!({}))]);
    let later = run("later");
    let daemon = user.exec("cat /data/pid");
    let table = || {
        NODE1
            .read(&format!("/proc/{daemon}/mountinfo"))
            .unwrap_or_default()
    };

    // The kubelet does nothing but unmount, so this shows that an unmount alone is enough.
    let folder = format!("/srv/node/{}", case.name);
    NODE1.run(&format!("mkdir {folder}; mount -t tmpfs tmpfs {folder}"));
    assert_has(&table(), &folder);
    NODE1.run(&format!("umount {folder}"));
    let uids = [earlier.uid.clone(), later.uid.clone(), folder];
    api::delete("Pod", &case.name, &later.name);
    [earlier, later].into_iter().for_each(Pod::delete);
    becomes(|| NODE1.run("losetup --list").contains(&case.name), false);
    assert!(uids.iter().all(|uid| !table().contains(uid)), "{}", table());
    user.shows("/data/pid", &daemon);
    user.delete();
    becomes(table, "");
}

#[test]
fn a_flex_driver_runs_in_its_root_for_csi_and_for_the_kubelet() {
    let case = Case::new("root-flex");
    let script = r#"#!/bin/sh
        case $1 in
          mount) mount -t tmpfs tmpfs "$2" && echo "$GREETING $(printf %s "$3" | jq -r .a)" >"$2/seen" ;;
          unmount) umount "$2" ;;
        esac && echo '{"status": "Success", "capabilities": {"attach": false}}'"#;
    let spec = json!({"root": {"image": case.root_image("flex", "", "busybox jq")}, "inlineVolumes": {"allowedOptions": ["a"]}});
    let driver = case.declare("flex", script, spec).ready();
    // As under Direct with no root, the policy does not apply to a native volume.
    let volumes = [
        driver.inline("csi", json!({"a": "1"})),
        driver.native("native", json!({"a": "2", "b": ""})),
    ];
    let pod = case.run("user", NODE2, &volumes);
    pod.shows(
        "/csi/seen /native/seen",
        "from the image 1\nfrom the image 2",
    );
    pod.delete();
}

#[test]
fn a_root_stays_while_a_daemon_that_attach_started_runs_in_it() {
    let case = Case::new("held-root");
    let [image, next] = ["first", "next"].map(|name| case.root_image(name, "", "busybox"));
    let commands = json!({
        "attach": "setsid sleep 999 >/dev/null 2>&1 & echo $! >/host@HOME@/pid",
        "detach": "kill $(cat /host@HOME@/pid) || :",
        "mount": TMPFS,
    });
    let driver = case
        .declare_commands("disk", commands, in_root(&image))
        .ready();
    let claim = case.claim("pv", &driver, "1Mi", json!({}));
    // With no pod, the daemon is the only user of the first revision.
    let attachment = json!({"attacher": "flex.flexor.dev", "nodeName": NODE1.name, "source": {"persistentVolumeName": claim}});
    case.create("VolumeAttachment", &claim, json!({"spec": attachment}));
    until(
        || case.get("VolumeAttachment", &claim),
        |found| found["status"]["attached"] == true,
    );
    driver.edit(json!({"root": {"image": next}}));
    let _driver = driver.ready();
    assert_eq!(copies_of(&image).len(), 1);
    case.delete("VolumeAttachment", &claim);
    becomes(|| copies_of(&image).len(), 0);
}
