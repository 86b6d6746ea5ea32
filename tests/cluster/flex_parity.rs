//! Tests that a driver gets the same calls from Flexor as from the kubelet. `docs/reference/flex-protocol.md`
//! lists each difference that these tests ignore.

use std::os::unix::fs::PermissionsExt;

use crate::harness::{drivers::*, *};

/// Branches for a driver that implements every call itself.
const ALL_CALLS: &str = r#"
    init) ok ;;
    getvolumename) ok '"volumeName":"discarded"' ;;
    attach) ok '"device":"/dev/first"' ;;
    isattached) ok '"attached":true' ;;
    waitforattach) ok '"device":"/dev/second"' ;;
    mountdevice) try mount --bind "$home/data" "$2"; ok ;;
    mount) try mount --bind "$home/data" "$2"; ok ;;
    unmount|unmountdevice) try umount "$2"; ok ;;
    detach|expandvolume|expandfs) ok ;;"#;

/// Runs a pod with the volume and then deletes it. Returns the driver's calls, without the parts
/// that are expected to differ.
fn record_life_cycle(
    case: &Case,
    driver: &Driver,
    volume: Value,
    last_call: &str,
    meanwhile: impl FnOnce(&Pod),
) -> Vec<String> {
    std::fs::write(driver.home("calls"), "").unwrap();
    let pod = case
        .launch(
            "user",
            NODE1,
            &[volume],
            json!({"spec": {"securityContext": {"fsGroup": 2000}}}),
        )
        .running();
    let uid = pod.uid.clone();
    meanwhile(&pod);
    pod.delete();
    until(|| driver.calls_of(last_call).len(), |count| *count > 0);
    let calls = driver
        .calls()
        .into_iter()
        .filter(|call| !["init", "getvolumename", "isattached"].contains(&&*call[1]));
    let normalize = |mut call: Vec<String>| {
        if call[1] != "mount" {
            call.iter_mut().for_each(|part| {
                *part = part.replace(
                    &format!(r#""kubernetes.io/pod.namespace":"{}","#, case.name),
                    "",
                )
            });
        }
        let line = call[1..]
            .join(" ")
            .replace(&format!("/var/lib/flexor/inline/{uid}"), "ROOT")
            .replace(&uid, "UID");
        line.replace("/var/lib/flexor", "ROOT")
            .replace(NODE1.kubelet_root, "ROOT")
            .replace(r#""kubernetes.io/fsGroup":"2000","#, "")
    };
    calls.map(normalize).collect()
}

fn record_native_and_inline(case: &Case, driver: &Driver, last_call: &str) -> [Vec<String>; 2] {
    let options =
        json!({"server": "a&b <c>", "Quote": "\"$(x)\" \\ é\u{2028}\u{8}\u{c}\u{7f}", "empty": ""});
    case.create(
        "Secret",
        "key",
        json!({"type": driver.name, "stringData": {"user": "me", "pass.word": "p+/=\n"}}),
    );
    let native = merged(
        driver.native("data", options.clone()),
        json!({"flexVolume": {"fsType": "xfs", "secretRef": {"name": "key"}}}),
    );
    let inline = merged(
        driver.inline("data", options),
        json!({"csi": {"fsType": "xfs", "nodePublishSecretRef": {"name": "key"}}}),
    );
    [native, inline].map(|volume| record_life_cycle(case, driver, volume, last_call, |_| ()))
}

/// Installs an attaching driver on the nodes and for kube-controller-manager, which needs the
/// driver to attach native volumes.
fn attaching_driver(case: &Case) -> Driver<'_> {
    let driver = case.install("whole", ALL_CALLS, "unsupported");
    let folder = lab_folder().join("control/flex").join(driver.folder());
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join(".whole"), script(ALL_CALLS, "unsupported")).unwrap();
    std::fs::set_permissions(
        folder.join(".whole"),
        std::fs::Permissions::from_mode(0o755),
    )
    .unwrap();
    std::fs::rename(folder.join(".whole"), folder.join("whole")).unwrap();
    driver
}

fn names(calls: &[String]) -> String {
    calls
        .iter()
        .map(|call| call.split(' ').next().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn a_plain_driver_gets_the_same_calls() {
    let case = Case::new("plain");
    let [native, inline] =
        record_native_and_inline(&case, &case.install("share", "", BIND), "unmount");
    assert_eq!(inline, native);
    assert_eq!(names(&inline), "mount unmount");
    assert_has(&inline[0], r#""kubernetes.io/secret/pass.word":"cCsvPQo=""#);
}

#[test]
fn an_attaching_driver_gets_the_same_calls_inline() {
    let case = Case::new("attaching");
    let driver = attaching_driver(&case);
    assert_has(
        &text(&driver.get()["status"]["warnings"][0]),
        "kube-controller-manager",
    );
    let [native, inline] = record_native_and_inline(&case, &driver, "detach");
    assert_eq!(inline, native);
    assert_eq!(
        names(&inline),
        "attach waitforattach mountdevice mount unmount unmountdevice detach"
    );
}

#[test]
fn an_attaching_driver_gets_the_same_calls_for_a_persistent_volume_that_grows() {
    let case = Case::new("persistent");
    let driver = attaching_driver(&case);
    let as_native =
        json!({"csi": null, "flexVolume": {"driver": driver.name, "options": {"size": "1G"}}});
    let [native, mut through_csi] = [as_native, json!({})].map(|more| {
        let claim = case.claim("pv", &driver, "1Gi", more);
        let calls = record_life_cycle(&case, &driver, claimed("data", &claim), "detach", |pod| {
            crate::disks::grow(&case, pod, &claim, "2Gi")
        });
        case.delete("PersistentVolumeClaim", &claim);
        case.delete("PersistentVolume", &claim);
        calls
    });
    assert_eq!(
        names(&through_csi),
        "attach waitforattach mountdevice mount expandvolume expandfs unmount unmountdevice detach"
    );
    // kube-controller-manager does not look for flex drivers when it expands.
    assert!(through_csi.remove(4).ends_with("-pv 2147483648 1073741824"));
    assert_eq!(through_csi, native);
}
