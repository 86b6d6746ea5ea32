//! What nodes install for a FlexDriver, and what its status says.

use std::{fs, os::unix::fs::MetadataExt, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{
    cluster::{BIND, Cluster, condition},
    node::NAMESPACE,
    waiting::{assert_has, becomes, until},
};
use crate::support::sha256_hex;

/// Creates or edits a ConfigMap in Flexor's namespace. Returns the part of a spec that names it as the source.
fn source_map(cluster: &Cluster, name: &str, body: Value) -> Value {
    cluster
        .api
        .apply(&format!("configmaps/{NAMESPACE}/{name}"), body);
    json!({"source": {"script": null, "configMap": {"name": name}}})
}

#[test]
fn each_fault_has_its_reason_and_reaches_neither_the_kubelet_nor_other_drivers() {
    let cluster = Cluster::start();
    let (good, script) = (cluster.script("", BIND), |branches| {
        cluster.script(branches, "")
    });
    // An ELF header for IBM Z.
    let foreign = [
        &b"\x7fELF\x02\x01\x01"[..],
        &[0; 9],
        &[2, 0, 22, 0],
        &[0; 100],
    ]
    .concat();
    let foreign = source_map(
        &cluster,
        "elf",
        json!({"binaryData": {"a": BASE64_STANDARD.encode(foreign)}}),
    );
    let two_keys = source_map(&cluster, "keys", json!({"data": {"a": "", "b": ""}}));
    let absent = json!({"source": {"script": null, "configMap": {"name": "absent"}}});
    let faults = [
        (
            "InitFailed",
            "no licence",
            script("init) fail 'no licence' ;;"),
            json!({}),
        ),
        (
            "InitTimedOut",
            "raise timeoutSeconds",
            script("init) sleep 999 ;;"),
            json!({"timeoutSeconds": 2}),
        ),
        (
            "InitReplyInvalid",
            "exit code 3",
            script("init) echo usage; exit 3 ;;"),
            json!({}),
        ),
        (
            "InitReplyInvalid",
            "crash the kubelet",
            script(r#"init) ok '"capabilities":null' ;;"#),
            json!({}),
        ),
        (
            "RequiredCommandMissing",
            "mount.nothing",
            good.clone(),
            json!({"requires": ["sh", "mount.nothing"]}),
        ),
        (
            "InterpreterMissing",
            "/bin/nosh",
            "#!/bin/nosh\n".to_owned(),
            json!({}),
        ),
        (
            "CRLFLineEndings",
            "dos2unix",
            good.replace('\n', "\r\n"),
            json!({}),
        ),
        (
            "ByteOrderMark",
            "without a BOM",
            format!("\u{feff}{good}"),
            json!({}),
        ),
        (
            "NoShebang",
            "#!/bin/sh",
            "echo hello\n".to_owned(),
            json!({}),
        ),
        ("WrongArchitecture", "s390x", String::new(), foreign),
        ("ConfigMapMissing", "create it", String::new(), absent),
        ("ConfigMapKeyMissing", "a, b", String::new(), two_keys),
    ];
    let mut drivers = vec![];
    for (index, (reason, hint, script, more)) in faults.into_iter().enumerate() {
        drivers.push((
            cluster.declare(&format!("d{index}"), &script, more),
            reason,
            hint,
        ));
    }
    cluster.install("good", "");
    for (driver, reason, hint) in drivers {
        assert_has(&driver.message(reason), hint);
        assert_eq!(condition(&driver.get(), "Degraded")["status"], "True");
        assert!(
            cluster
                .nodes
                .iter()
                .all(|node| !driver.file_on(node).exists()),
            "{reason}"
        );
        cluster.delete(&driver.path());
    }
}

#[test]
fn a_config_map_is_watched_unless_it_is_pinned() {
    let cluster = Cluster::start();
    let versions = ["# one", "# two", "# three"].map(|version| cluster.script(version, BIND));
    let edit = |content: &str| source_map(&cluster, "driver", json!({"data": {"any": content}}));
    let driver = cluster.declare("share", "", edit(&versions[0])).ready();
    edit(&versions[1]);
    becomes(|| driver.installed(), [versions[1].as_str(); 2]);

    driver.edit(
        json!({"source": {"configMap": {"sha256": sha256_hex(&versions[1]).to_uppercase()}}}),
    );
    driver.reports("Probed");
    edit(&versions[2]);
    assert_eq!(driver.reports("ChecksumMismatch")["readyNodes"], 2);
    assert_eq!(driver.installed(), [versions[1].as_str(); 2]);
}

#[test]
fn a_file_is_put_back_when_it_is_damaged_and_otherwise_left_alone() {
    let cluster = Cluster::start();
    let (driver, node) = (cluster.install("share", ""), &cluster.nodes[0]);
    let file = driver.file_on(node);
    let state = || {
        Some((
            fs::read_to_string(&file).ok()?,
            file.metadata().ok()?.mode() & 0o777,
        ))
    };
    for damage in [
        "rm $file",
        "echo >>$file",
        "chmod 644 $file",
        "rm -r $(dirname $file)",
        "ln -sf /bin/true $file",
    ] {
        node.run(&format!("file=plugins/example~share/share; {damage}"));
        becomes(state, Some((cluster.script("", BIND), 0o755)));
    }
    let identity = || {
        file.metadata()
            .map(|stat| (stat.ino(), stat.ctime(), stat.ctime_nsec()))
            .unwrap()
    };
    let (before, revision) = (identity(), driver.reports("Probed")["revision"].take());
    driver.edit(json!({"requires": ["sh"]}));
    assert_ne!(driver.reports("Probed")["revision"], revision);
    assert_eq!(identity(), before);
}

#[test]
fn a_running_binary_is_replaced() {
    let cluster = Cluster::start();
    let node = &cluster.nodes[0];
    let binaries = [1, 2].map(|version| {
        let reply = r#"{\"status\":\"Success\"}"#;
        let main = format!("int main(int argc, char **argv) {{ if (argc == 1) sleep(600 + {version}); puts(\"{reply}\"); }}");
        fs::write(node.root.join("driver.c"), format!("#include <stdio.h>\n#include <unistd.h>\n{main}")).unwrap();
        node.run("cc driver.c -o driver");
        fs::read(node.root.join("driver")).unwrap()
    });
    let source = |binary| {
        source_map(
            &cluster,
            "binary",
            json!({"binaryData": {"driver": BASE64_STANDARD.encode(binary)}}),
        )
    };
    let file = cluster
        .declare("binary", "", source(&binaries[0]))
        .ready()
        .file_on(node);
    // Another test's child process may still hold the file open for writing.
    let mut running = super::waiting::until(|| Command::new(&file).spawn(), Result::is_ok).unwrap();
    source(&binaries[1]);
    becomes(|| fs::read(&file).unwrap() == binaries[1], true);
    assert!(running.try_wait().unwrap().is_none());
    running.kill().and_then(|()| running.wait()).unwrap();
}

#[test]
fn what_a_driver_wrote_beside_itself_reaches_its_next_revision_and_is_never_deleted() {
    let cluster = Cluster::start();
    let counting = |version| {
        cluster.script(
            &format!("init) echo {version} >>\"$(dirname \"$0\")/state\" ;;"),
            BIND,
        )
    };
    let driver = cluster
        .declare("share", &counting(1), json!({"kubeletPlugin": "None"}))
        .ready();
    for version in 2..=4 {
        driver.edit(json!({"source": {"script": counting(version)}}));
        driver.reports("Probed");
    }
    cluster.delete(&driver.path());
    let kept = cluster
        .nodes
        .each_ref()
        .map(|node| node.run("cat state/leftovers/example~share-*/state"));
    assert_eq!(kept, ["1\n2\n3\n4"; 2]);
}

#[test]
fn commands_with_a_syntax_error_or_a_failing_probe_never_serve() {
    let cluster = Cluster::start();
    let driver = cluster
        .declare_commands("share", json!({"mount": "- a"}), json!({}))
        .ready();
    let serving = driver.get()["status"]["revision"].clone();
    assert_eq!(driver.installed(), ["", ""]);
    for (commands, reason, cause) in [
        (
            json!({"unmount": "if true; then"}),
            "SyntaxError",
            "unmount: ",
        ),
        (
            json!({"unmount": null, "probe": "echo no route to the server; exit 3"}),
            "ProbeFailed",
            "no route to the server (exit code 3)",
        ),
    ] {
        driver.edit(json!({"commands": commands}));
        assert_has(&driver.message(reason), cause);
        for node in ["node1", "node2"] {
            assert_eq!(
                cluster.api.get(&format!("flexnodes/{node}"))["status"]["drivers"][0]["revision"],
                serving
            );
        }
    }
}

#[test]
fn a_flexnode_that_is_made_again_has_its_grants_from_the_start() {
    let cluster = Cluster::start();
    let driver = cluster
        .declare_commands("share", json!({"mount": ":"}), json!({}))
        .ready();
    until(
        || driver.get()["status"]["stableRevision"].take(),
        |stable| stable.is_string(),
    );
    // No agent runs on this node, so its FlexNode stays as the controller made it.
    cluster.api.apply("nodes/node3", json!({}));
    let made = until(
        || cluster.api.get("flexnodes/node3"),
        |node| !node.is_null(),
    );
    assert_eq!(made["spec"]["drivers"][0]["driver"], "example/share");
}
