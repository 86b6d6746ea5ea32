//! `flexor check`, which needs no cluster. It mounts in a private namespace, and one test needs root for a loop device.
#![allow(clippy::unwrap_used, reason = "a failed step is a failed test")]

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Output},
};

use serde_json::Value;

const BIND: &str = include_str!("drivers/bind.sh");

fn flexor(arguments: &[&str], temporary: &Path) -> (Option<i32>, String) {
    let Output {
        status,
        stdout,
        stderr,
    } = Command::new(env!("CARGO_BIN_EXE_flexor"))
        .args(arguments)
        .env("TMPDIR", temporary)
        .output()
        .unwrap();
    (
        status.code(),
        String::from_utf8([stdout, stderr].concat()).unwrap(),
    )
}

/// Returns its path.
fn write_driver(folder: &Path, branches: &str, rest: &str) -> String {
    let driver = folder.join("acme~share/share");
    fs::create_dir(driver.parent().unwrap()).unwrap();
    let common = include_str!("drivers/common.sh").replace("@SHARED@", folder.to_str().unwrap());
    fs::write(
        &driver,
        format!("{common}case $1 in\n{branches}\nesac\n{rest}"),
    )
    .unwrap();
    fs::set_permissions(&driver, fs::Permissions::from_mode(0o755)).unwrap();
    driver.to_str().unwrap().to_owned()
}

/// Checks a driver, and sees that the check leaves nothing behind. Returns the exit code and the output.
fn check(branches: &str, rest: &str, flags: &[&str]) -> (Option<i32>, String) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (driver, temporary) = (
        write_driver(folder.path(), branches, rest),
        folder.path().join("tmp"),
    );
    fs::create_dir(&temporary).unwrap();
    let outcome = flexor(&[&["check", &driver], flags].concat(), &temporary);
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0, "{outcome:?}");
    assert!(
        !fs::read_to_string("/proc/self/mountinfo")
            .unwrap()
            .contains(folder.path().to_str().unwrap())
    );
    outcome
}

fn calls(report: &str) -> String {
    let report: Value = serde_json::from_str(report).unwrap();
    report["calls"]
        .as_array()
        .unwrap()
        .iter()
        .map(|call| call["call"].as_str().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn a_good_driver_passes_and_its_secrets_are_not_shown() {
    let knows = r#"mount) [ "$(option "$3" a)/$(option "$3" kubernetes.io/secret/key | base64 -d)" = b=c/hunter2 ] || fail wrong ;;"#;
    let (code, output) = check(
        knows,
        BIND,
        &["--option", "a=b=c", "--secret", "key=hunter2"],
    );
    assert_eq!(code, Some(0), "{output}");
    for part in [
        "/volumes/acme~share/flexor-check {",
        "secret/key\":\"[redacted]",
        "Success, exit code 0, ",
        " ms",
        "acme/share passes.",
    ] {
        assert!(output.contains(part), "{part}: {output}");
    }
    assert!(!output.contains("hunter2") && !output.contains("aHVudGVyMg"));
}

#[test]
fn a_short_secret_hides_no_other_text() {
    let (code, output) = check(
        "",
        BIND,
        &["--option", "path=/srv/share", "--secret", "user=s"],
    );
    assert!(
        code == Some(0) && output.contains(r#""path":"/srv/share""#),
        "{output}"
    );
    assert!(
        output.contains("Success, exit code 0") && output.contains(r#"secret/user":"[redacted]"#),
        "{output}"
    );
}

#[test]
fn a_script_that_is_not_executable_is_checked_and_left_as_it_is() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let driver = write_driver(folder.path(), "", BIND);
    fs::set_permissions(&driver, fs::Permissions::from_mode(0o644)).unwrap();
    let (code, output) = flexor(&["check", &driver], folder.path());
    assert!(
        code == Some(0) && output.contains("the file is not executable"),
        "{output}"
    );
    assert_eq!(
        fs::metadata(&driver).unwrap().permissions().mode() & 0o777,
        0o644
    );
}

#[test]
fn an_attaching_driver_goes_through_every_fallback() {
    let (code, report) = check(
        "",
        include_str!("drivers/disk.sh"),
        &[
            "-o",
            "size=320M",
            "--fs-type",
            "xfs",
            "--grow",
            "320Mi:1Gi",
            "--output",
            "json",
        ],
    );
    let expected = "init getvolumename attach isattached waitforattach mountdevice mount expandvolume expandfs unmount unmountdevice detach";
    assert_eq!(
        (code, calls(&report).as_str()),
        (Some(0), expected),
        "{report}"
    );
    let grown: u64 = report
        .split("now has ")
        .nth(1)
        .unwrap()
        .split('"')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(grown > 900 << 20, "{report}");
}

#[test]
fn each_fault_and_each_trip_of_the_kubelet_is_named() {
    for (branches, kind, finding) in [
        ("mount) echo warning >&2 ;;", "kubelet", "invalid character"),
        ("mount) sleep 999 & ;;", "kubelet", "would wait for ever"),
        ("unmount) ok ;;", "kubelet", "left a mount"),
        (
            r#"init) ok '"capabilities":null' ;;"#,
            "kubelet",
            "crash the kubelet",
        ),
        (
            r#"init) ok ;; mountdevice) mkdir "$2/in"; mount -t tmpfs a "$2/in"; ok ;;
            unmountdevice) ok ;; detach) rmdir "$TMPDIR"/*/state/plugins/*/*/*/*/mounts/*/in; ok ;;"#,
            "kubelet",
            "unmountdevice replied Success, but left a mount",
        ),
        (
            "init) ok ;; isattached) ok ;; detach) fail 'in use' ;;",
            "fault",
            "in use",
        ),
        ("mount) ok ;;", "fault", "nothing is mounted"),
        (
            "mount) (sleep 1; echo 'bad password' >&2) & ok ;;",
            "fault",
            "Its output: bad password",
        ),
        (
            "mount) sleep 999 & ok ;;",
            "fault",
            "mounted nothing in 5 s and was killed",
        ),
        (
            r#"mount) sleep 999 & echo '{"status":"Failure","message":"no route"}'; exit 0 ;;"#,
            "fault",
            "failed: no route",
        ),
        ("mount) sleep 999 ;;", "fault", "was killed"),
        ("mount) fail 'no route' ;;", "fault", "no route"),
        (
            "mount) fail \"$(head -c 99999 /dev/zero | tr '\\0' '\\1')\" ;;",
            "fault",
            "make the reply short",
        ),
        ("unmount) fail busy ;;", "fault", "busy"),
        (
            "init) echo '{\"status\":\"success\"}'; exit ;;",
            "fault",
            "spelled so",
        ),
    ] {
        let (code, report) = check(
            branches,
            BIND,
            &["--output", "json", "--timeout-seconds", "5"],
        );
        let report: Value = serde_json::from_str(&report).unwrap();
        let is_expected = |found: &Value| {
            found["kind"] == kind && found["message"].as_str().unwrap().contains(finding)
        };
        assert!(
            report["findings"]
                .as_array()
                .unwrap()
                .iter()
                .any(is_expected),
            "{branches}: {report:#}"
        );
        assert_eq!((code, &report["passed"]), (Some(1), &Value::Bool(false)));
    }
}

#[test]
fn unusual_habits_that_work_under_the_kubelet_pass() {
    for branches in [
        // Waits for a helper that has daemonised.
        r#"mount) pid=$(sleep 0.2 >/dev/null & echo $!); while kill -0 "$pid" 2>/dev/null; do sleep 0.05; done ;;"#,
        // Waits for the daemon of an earlier call.
        r#"mount) sleep 999 >/dev/null 2>&1 & echo $! >"$home/pid" ;;
           unmount) read -r pid <"$home/pid"; while kill "$pid" 2>/dev/null; do sleep 0.05; done ;;"#,
        // Mounts well after its reply.
        r#"mount) (sleep 4; mount --bind "$home/data" "$2") >/dev/null 2>&1 & ok ;;"#,
        // Names its device only once, and answers Success to what it does not know.
        r#"init) ok ;; attach) mkdir "$home/attached" 2>/dev/null || ok; ok '"device":"/dev/first"' ;;
           isattached|mountdevice) ok ;; waitforattach) [ "$2" = /dev/first ] || fail "no device" ;;"#,
        r#"mount) mount --bind "$home/data" "$2"; printf %s "$3" | jq '.status = "Success"'; exit ;;"#,
    ] {
        let (code, output) = check(branches, BIND, &[]);
        assert_eq!(code, Some(0), "{branches}: {output}");
    }
}

#[test]
fn in_tmp_the_path_is_as_deep_as_the_kubelets() {
    let counts = r#"mount) [ "$(echo "${2#"$TMPDIR"}" | cut -d/ -f5)" = "$(option "$3" kubernetes.io/pod.uid)" ] || fail "$2" ;;"#;
    let (code, output) = check(counts, BIND, &[]);
    assert_eq!(code, Some(0), "{output}");
}

#[test]
fn files_that_no_unmount_removes_are_named_and_kept() {
    let temporary = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let driver = write_driver(
        temporary.path(),
        r#"mount) echo kept >"$2/file"; ok ;; unmount) unsupported ;;"#,
        BIND,
    );
    let (code, output) = flexor(&["check", &driver, "--no-verify-mount"], temporary.path());
    assert!(
        code == Some(1) && output.contains("the pod would stay Terminating"),
        "{output}"
    );
    let kept = output
        .split("are kept in ")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap();
    assert_eq!(
        Command::new("grep")
            .args(["-rh", ".", kept])
            .output()
            .unwrap()
            .stdout,
        b"kept\n"
    );
}

#[test]
fn options_past_the_kernels_limit_are_explained() {
    let large = |key| format!("{key}={}", "x".repeat(100_000));
    let (code, output) = check("", BIND, &["-o", &large("a"), "-o", &large("b")]);
    assert!(code == Some(1) && output.contains("exceed the kernel's limit of 128 KiB"));
}

#[test]
fn bad_arguments_are_explained() {
    for (flags, remedy) in [
        (["-o", "kubernetes.io/x=1"], "is reserved"),
        (["-o", "bare"], "KEY=VALUE"),
        (["--secret", "hunter2"], "KEY=VALUE"),
    ] {
        let (code, output) = check("", BIND, &flags);
        assert!(
            code == Some(2) && output.contains(remedy) && !output.contains("hunter2"),
            "{output}"
        );
    }
    assert!(
        flexor(&["check", "/no/such/driver"], Path::new("/"))
            .1
            .contains("cannot read the driver /no/such/driver")
    );
}

/// Checks a FlexDriver with this spec, and sees that the check leaves nothing behind.
fn check_spec(spec: Value, flags: &[&str]) -> (Option<i32>, String) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (file, temporary) = (folder.path().join("driver.yaml"), folder.path().join("tmp"));
    let manifest = serde_json::json!({"kind": "FlexDriver", "spec": spec}).to_string();
    fs::write(
        &file,
        manifest.replace("@HOME@", folder.path().to_str().unwrap()),
    )
    .unwrap();
    fs::create_dir(&temporary).unwrap();
    let outcome = flexor(
        &[&["check", file.to_str().unwrap()], flags].concat(),
        &temporary,
    );
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0, "{outcome:?}");
    outcome
}

#[test]
fn a_flexdriver_of_commands_is_taken_through_its_verbs() {
    let spec = |commands| serde_json::json!({"driver": "acme/share", "commands": commands});
    let fuse = r#"cat "$FLEXOR_SECRETS/key"; exec bindfs -f "$FLEXOR_STATE" "$FLEXOR_DIR""#;
    let (code, output) = check_spec(
        spec(serde_json::json!({"mount": fuse})),
        &["-s", "key=hunter2"],
    );
    assert!(
        code == Some(0) && output.contains("[redacted]") && !output.contains("hunter2"),
        "{output}"
    );

    let attach = r#"truncate -s 8M @HOME@/disk; echo device=@HOME@/disk >"$FLEXOR_OUTPUT""#;
    let (code, output) = check_spec(
        spec(serde_json::json!({"attach": attach, "detach": ":"})),
        &["--output", "json"],
    );
    assert_eq!(
        (code, &*calls(&output)),
        (Some(0), "syntax attach detach detach")
    );
    for (commands, expected, cause) in [
        (
            serde_json::json!({"attach": attach, "detach": r#"ls "$FLEXOR_DEVICE""#}),
            1,
            "detach fails when nothing is attached",
        ),
        (serde_json::json!({"mount": "if"}), 1, "syntax error"),
        (
            serde_json::json!({"mount": ":", "detach": ":"}),
            2,
            "without commands.attach",
        ),
    ] {
        let (code, output) = check_spec(spec(commands), &[]);
        assert!(code == Some(expected) && output.contains(cause), "{output}");
    }
}

#[test]
fn a_driver_that_provisions_makes_its_volume_twice_and_deletes_it_twice() {
    let spec = |provision: &str, delete: &str| {
        let provision = format!(
            r#"{provision} @HOME@/$FLEXOR_SIZE; echo folder=@HOME@/$FLEXOR_SIZE >"$FLEXOR_OUTPUT""#
        );
        let mount = r#"mount --bind "$OPT_folder" "$FLEXOR_DIR""#;
        serde_json::json!({"driver": "acme/share", "commands": {"provision": provision, "mount": mount, "delete": delete}})
    };
    let good = spec("mkdir -p", "rm -rf @HOME@/1073741824");
    let (code, output) = check_spec(good.clone(), &["--output", "json"]);
    assert_eq!(
        (code, &*calls(&output)),
        (Some(0), "syntax provision provision mount delete delete")
    );
    let (code, output) = check_spec(good, &["--output", "json", "--static", "-o", "folder=/usr"]);
    assert_eq!((code, &*calls(&output)), (Some(0), "syntax mount"));
    for (spec, cause) in [
        (
            spec("mkdir", ":"),
            "provision fails when its storage exists",
        ),
        (
            spec("mkdir -p", r#"rm -rf "$OPT_folder""#),
            "delete fails when nothing is there",
        ),
    ] {
        let (code, output) = check_spec(spec, &[]);
        assert!(code == Some(1) && output.contains(cause), "{output}");
    }
}

#[test]
fn what_only_the_kubelet_fails_on_passes_for_a_driver_that_it_never_runs() {
    let noisy = "#!/bin/sh\necho noise; [ $1 != mount ] || mount -t tmpfs tmpfs $2; [ $1 != unmount ] || umount $2
                 echo '{\"status\": \"Success\", \"capabilities\": {\"attach\": false}}'";
    let spec = |plugin| serde_json::json!({"driver": "acme/share", "source": {"script": noisy}, "kubeletPlugin": plugin});
    for (plugin, flags, expected) in [
        ("Direct", &[][..], 1),
        ("Direct", &["--csi-only"], 0),
        ("None", &[], 0),
        ("Supervised", &[], 0),
    ] {
        let (code, output) = check_spec(spec(plugin), flags);
        assert_eq!(code, Some(expected), "{output}");
    }
}

#[test]
fn a_flexdriver_is_checked_in_the_folder_of_its_root() {
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let fill = "mkdir bin; cp $(which busybox) bin; bin/busybox --install bin; touch marker";
    assert!(
        Command::new("sh")
            .args(["-ec", fill])
            .current_dir(&root)
            .status()
            .unwrap()
            .success()
    );
    let mount = r#"ls /marker /host/proc/1 >/dev/null; mount -t tmpfs tmpfs "$FLEXOR_DIR""#;
    let spec = serde_json::json!({"driver": "acme/share", "root": {"image": "a"}, "commands": {"mount": mount}});
    let (code, output) = check_spec(spec.clone(), &["--root", root.path().to_str().unwrap()]);
    assert_eq!(code, Some(0), "{output}");
    let (code, output) = check_spec(spec, &[]);
    assert!(
        code == Some(1) && output.contains("pass --root"),
        "{output}"
    );
}
