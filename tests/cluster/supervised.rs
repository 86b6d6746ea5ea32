//! Tests native `flexVolume` volumes whose calls go through Flexor's shim.

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};

use crate::harness::{drivers::*, *};

fn supervised<'a>(case: &'a Case, branches: &str, more: Value) -> Driver<'a> {
    case.declare(
        "share",
        &script(branches, BIND),
        merged(
            json!({"kubeletPlugin": "Supervised", "timeoutSeconds": 10}),
            more,
        ),
    )
    .ready()
}

#[test]
fn native_volumes_get_the_runner_and_its_errors() {
    let case = Case::new("shimmed");
    let branches = r#"mount) case $(option "$3" mood) in
        noisy) echo warning >&2; (while [ -d "$2" ]; do sleep 0.5; done) & ;;
        hanging) sleep 999 ;;
        lying) ok ;;
        leaky) mount -t tmpfs half "$2"; fail "bad password $(option "$3" kubernetes.io/secret/password | base64 -d)" ;;
        esac ;;"#;
    let driver = supervised(&case, branches, json!({}));
    let password = format!("pw-{:x}", fastrand::u64(..));
    case.create(
        "Secret",
        "key",
        json!({"type": driver.name, "stringData": {"password": password}}),
    );
    let launch = |mood| {
        case.launch(
            mood,
            NODE2,
            &[merged(
                driver.native("data", json!({"mood": mood})),
                json!({"flexVolume": {"secretRef": {"name": "key"}}}),
            )],
            json!({}),
        )
    };
    let [noisy, hanging, lying, leaky] = ["noisy", "hanging", "lying", "leaky"].map(launch);
    let noisy = noisy.running();
    assert_eq!(noisy.count_events("FailedMount"), 0);
    hanging.event("did not finish in 10 s");
    lying.event("nothing is mounted");
    leaky.event("bad password [redacted]");
    assert_eq!(leaky.get()["status"]["phase"], "Pending");

    let journal = NODE2.run("journalctl --no-pager");
    assert!(
        !journal.contains(&password)
            && !journal.contains(&BASE64_STANDARD_NO_PAD.encode(&password))
    );
    let metrics = NODE2.metrics();
    assert_has(
        &metrics,
        &format!(
            r#"flexor_driver_calls_total{{driver="{}",call="mount",outcome="timeout"}}"#,
            driver.name
        ),
    );
    let probes = driver.calls_of("init").len();
    assert_has(
        &NODE2.run(&format!("{} init", driver.file_on(NODE2))),
        r#""attach":false"#,
    );
    assert_eq!(driver.calls_of("init").len(), probes);
    api::delete("Pod", &case.name, "");
    [noisy, hanging, lying, leaky]
        .into_iter()
        .for_each(Pod::delete);
}

#[test]
fn the_policy_holds_for_native_inline_volumes_and_not_for_persistent_ones() {
    let case = Case::new("gated");
    let driver = supervised(
        &case,
        "",
        json!({"inlineVolumes": {"namespaceSelector": {"matchLabels": {"team": case.name}}, "allowedOptions": []}}),
    );
    let claim = case.claim(
        "pv",
        &driver,
        "1Gi",
        json!({"csi": null, "flexVolume": {"driver": driver.name, "options": {"server": "a"}}}),
    );
    case.run("persistent", NODE1, &[claimed("data", &claim)]);
    let inline = case.launch(
        "inline",
        NODE1,
        &[driver.native("data", json!({}))],
        json!({}),
    );
    inline.event("closed to inline volumes in the namespace");
    case.patch(
        "Namespace",
        &case.name,
        json!({"metadata": {"labels": {"team": case.name}}}),
    );
    inline.running();
    let impostor = case.launch(
        "impostor",
        NODE1,
        &[driver.native(&claim, json!({"server": "b"}))],
        json!({}),
    );
    impostor.event("may not set the option \"server\"");
    assert_eq!(driver.calls_of("mount").len(), 2);
    driver.edit(json!({"inlineVolumes": null}));
    impostor.running();
}

#[test]
fn switching_keeps_volumes_working_and_retain_leaves_no_shim() {
    let case = Case::new("switch");
    let version = |number| {
        script(
            &format!(r#"unmount) echo {number} >>"$home/unmounted-by" ;;"#),
            BIND,
        )
    };
    let driver = case
        .declare("share", &version(1), json!({"deletionPolicy": "Retain"}))
        .ready();
    let switch = |spec| {
        driver.edit(spec);
        driver.reports("Probed");
    };
    let run = |name| case.run(name, NODE1, &[driver.native("data", json!({}))]);
    let direct = run("direct");
    switch(json!({"kubeletPlugin": "Supervised"}));
    let [pinned, outlives] = ["pinned", "outlives"].map(run);
    direct.exec("echo kept >/data/file");
    direct.delete();
    switch(json!({"source": {"script": version(2)}}));
    pinned.delete();
    switch(json!({"kubeletPlugin": "Direct"}));
    outlives.shows("/data/file", "kept");
    outlives.delete();
    assert_eq!(driver.read("unmounted-by"), "1\n1\n2");

    switch(json!({"kubeletPlugin": "Supervised"}));
    let last = run("last");
    case.delete("FlexDriver", &driver.resource);
    assert_eq!(
        NODE1.list(&format!("{}/{}", NODE1.plugin_folder, driver.folder())),
        ["share"]
    );
    assert_eq!(NODE1.read(&driver.file_on(NODE1)).unwrap(), version(2));
    last.delete();
    NODES.iter().for_each(|node| {
        drop(node.run(&format!("rm -r {}/{}", node.plugin_folder, driver.folder())))
    });
    let preinstalled = json!({"spec": {"driver": driver.name, "source": {"preinstalled": {}}, "kubeletPlugin": "Supervised"}});
    assert_has(
        &case
            .try_create("FlexDriver", &case.name, preinstalled)
            .unwrap_err(),
        "cannot be Supervised",
    );
}

#[test]
fn the_shim_binds_the_device_folder_itself_for_a_driver_without_mount() {
    let case = Case::new("fallback");
    let driver = supervised(
        &case,
        r#"mountdevice) try mount -t tmpfs device "$2"; ok ;; mount|unmount) unsupported ;;"#,
        json!({}),
    );
    let root = format!("/srv/node/{}", case.name);
    let (device, pod) = (
        format!(
            "{root}/plugins/kubernetes.io/flexvolume/{}/mounts/v",
            driver.name
        ),
        format!("{root}/pods/u/volumes/{}/v", driver.folder()),
    );
    let shim = |arguments: String| {
        assert_has(
            &NODE1.run(&format!(
                "mkdir -p {device} {pod}; {} {arguments}",
                driver.file_on(NODE1)
            )),
            r#""status":"Success""#,
        )
    };
    shim(format!("mountdevice {device} /dev/a {{}}"));
    shim(format!("mount {pod} {{}}"));
    assert_has(&NODE1.mounts(&pod).concat(), "tmpfs device");
    shim(format!("unmount {pod}"));
    shim(format!("unmountdevice {device}"));
    assert_eq!(NODE1.mounts(&root), Vec::<String>::new());
}

#[test]
fn a_retained_driver_that_is_in_conflict_can_be_deleted() {
    let case = Case::new("contested");
    let folder = format!("{}/{}~share", NODE1.plugin_folder, case.name);
    NODE1.run(&format!(
        "mkdir -p {folder}; install /bin/true {folder}/share"
    ));
    let driver = case.declare(
        "share",
        &script("", BIND),
        json!({"kubeletPlugin": "Supervised", "deletionPolicy": "Retain"}),
    );
    driver.reports("FileConflict");
    case.delete("FlexDriver", &driver.resource);
    assert_eq!(NODE1.list(&folder), ["share"]);
    NODES.iter().for_each(|node| {
        drop(node.run(&format!(
            "rm -rf {}/{}",
            node.plugin_folder,
            driver.folder()
        )))
    });
}

#[test]
fn an_administrator_can_release_a_native_volume() {
    let case = Case::new("native-stuck");
    let driver = supervised(&case, "unmount) fail 'not today' ;;", json!({}));
    let pod = case.run("user", NODE1, &[driver.native("stuck", json!({}))]);
    pod.terminate();
    pod.event("not today");
    assert_has(
        &NODE1
            .flexor(&format!("release stuck --pod {}", pod.uid))
            .unwrap(),
        "next try",
    );
    pod.delete();
}

#[test]
fn a_new_driver_is_supervised_and_a_stored_one_keeps_its_value() {
    let case = Case::new("default");
    let driver = case
        .declare("new", &script("", BIND), json!({"kubeletPlugin": null}))
        .ready();
    let pod = case.run("user", NODE1, &[driver.native("data", json!({}))]);
    let shim = || {
        NODE1
            .list(&format!("{}/{}", NODE1.plugin_folder, driver.folder()))
            .contains(&"flexor-shim.json".to_owned())
    };
    assert!(shim());
    pod.delete();

    // The API server gave this value to each object of the earlier releases, and a manifest that lacks it leaves it.
    driver.edit(json!({"kubeletPlugin": "Direct"}));
    let manifest = json!({"apiVersion": "flexor.dev/v1alpha1", "kind": "FlexDriver", "metadata": {"name": driver.resource}, "spec": {"driver": driver.name}});
    case.shell()
        .run(&format!("echo '{manifest}' | kubectl apply -f -"))
        .unwrap();
    assert_eq!(driver.get()["spec"]["kubeletPlugin"], "Direct");
    becomes(shim, false);
}
