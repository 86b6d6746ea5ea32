//! Tests the ready-made drivers `flexor/nfs` and `flexor/smb`, against the kernel's NFS server and Samba.

use super::{
    shares::{ADDRESS, PASSWORD, Server},
    *,
};
use crate::{harness::claims::*, ready_made::*};

/// The other node has no mount helpers.
fn install(name: &str, unit: &str) -> Case {
    let case = Case::exclusive(name);
    VM.run(&format!(
        "systemctl restart {unit}; cd /srv/export; rm -rf claims; mkdir -p media; echo static >media/file; ln -sfn /etc link"
    ));
    kubectl(&format!(
        "apply -k {}/manifests/drivers",
        repository().display()
    ));
    let label = format!("ready.flexor.dev/flexor-{name}");
    becomes(
        || api::get("Node", "", VM.name)["metadata"]["labels"][&label].take(),
        "true",
    );
    case
}

fn assert_the_example_works(case: &Case, driver: &str, replacements: &[(&str, &str)]) {
    let on_vm = (
        "spec:\n  terminationG",
        "spec:\n  nodeName: node2\n  terminationG",
    );
    let run = example(case, driver, &[replacements, &[on_vm]].concat());
    assert_eq!(
        run(
            "cat /media/file; ! touch /media/new 2>/dev/null && mkdir /data/a && echo precious >/data/a/file"
        ),
        "static"
    );
    // Over SMB a pod cannot make a link that the server would follow.
    run("ln -s ../other /data/link || :");
    let volume = case.bound(driver);
    case.delete("Pod", driver);
    assert_eq!(
        VM.run(&format!(
            "cd /srv/export/claims; cat {volume}/a/file; mkdir other; touch other/file"
        )),
        "precious"
    );
    // Samba shows such a link as the folder that it leads to.
    VM.run(&format!(
        "ln -s ../../media /srv/export/claims/{volume}/planted"
    ));
    case.delete_claim(driver);
    if driver == "smb" {
        let archived =
            format!("cd /srv/export/claims; cat archived-{volume}/a/file; rm -r archived-{volume}");
        assert_eq!(VM.run(&archived), "precious");
    }
    assert_eq!(
        VM.run("cd /srv/export; find claims media | sort | xargs"),
        "claims claims/other claims/other/file media media/file"
    );
    assert_eq!(VM.mounts(ADDRESS), Vec::<String>::new());
}

/// `wrong` are options, and what the event has to say of them.
fn assert_faults_are_explained(
    case: &Case,
    driver: &str,
    server: &Server,
    with: impl Fn(&str, Value) -> Value,
    wrong: Vec<(Value, &str)>,
) {
    let common = [
        (json!({"subDir": "media/../.."}), "has '..' in it"),
        (json!({"subDir": "absent"}), "has no folder 'absent"),
        (
            json!({"subDir": "${pvc.metadata.name}"}),
            "variables are not expanded",
        ),
    ];
    let faults = wrong.into_iter().chain(common).enumerate();
    let mut faults = Vec::from_iter(
        faults.map(|(number, (options, cause))| (with(&format!("bad{number}"), options), cause)),
    );
    faults.push((inline(driver, json!({})), "closed to inline volumes"));
    assert_all_refused_on(VM, case, faults);

    let leaving = case.run(
        "leaving",
        VM,
        &[with("leaving", json!({"subDir": "/media/"}))],
    );
    let outage = server.hang();
    assert_all_refused_on(
        VM,
        case,
        vec![(with("away", json!({})), "the server cannot be reached")],
    );
    leaving.delete();
    drop(outage);
}

#[test]
fn nfs_serves_claims_and_says_what_is_wrong() {
    let server = Server::nfs();
    let case = install("nfs", "nfs-server");
    assert_the_example_works(&case, "nfs", &[("nfs.example", ADDRESS)]);
    let options = |more| merged(json!({"server": ADDRESS, "share": "/srv/export"}), more);
    let with = |name: &str, more| persistent(&case, name, "nfs", options(more), json!({}));
    let wrong = vec![
        (json!({"share": "/srv/absent"}), "correct share"),
        (json!({"share": "/srv/export/.."}), "has '..' in it"),
        (json!({"subDir": "link/ssl"}), "is a symlink"),
        (json!({"server": "-o"}), "write a host name"),
    ];
    assert_faults_are_explained(&case, "nfs", &server, with, wrong);

    // A claim that could not be provisioned leaves no attempt behind, even with no server to delete from.
    let class = json!({"volumeBindingMode": "Immediate", "parameters": options(json!({"server": "127.0.0.2"}))});
    case.request(
        "refused",
        &case.class("refused", "flexor/nfs", class),
        "1Mi",
        json!({}),
    );
    case.event("refused", "cannot mount 127.0.0.2:/srv/export");
    case.delete(CLAIM, "refused");
    becomes(
        || {
            api::list(
                "ConfigMap",
                "flexor-system",
                "labelSelector=flexor.dev/provisioning",
            )
            .len()
        },
        0,
    );
}

#[test]
fn smb_serves_claims_takes_new_passwords_and_says_what_is_wrong() {
    let server = Server::samba();
    let case = install("smb", "smbd");
    assert_the_example_works(
        &case,
        "smb",
        &[
            ("smb.example", ADDRESS),
            ("my-user", "root"),
            ("my-password", PASSWORD),
        ],
    );
    let login = format!("{}-smb", case.name);
    let parameters = json!({
        "source": format!("//{ADDRESS}/export"),
        "subDir": "removed",
        "onDelete": "Delete",
        "csi.storage.k8s.io/provisioner-secret-name": login,
        "csi.storage.k8s.io/provisioner-secret-namespace": "flexor-system",
    });
    let class = case.class(
        "removing",
        "flexor/smb",
        merged(at_once_on(VM), json!({"parameters": parameters})),
    );
    case.request("removed", &class, "1Mi", json!({}));
    VM.run(&format!(
        "touch /srv/export/removed/{}/file",
        case.bound("removed")
    ));
    case.delete_claim("removed");
    VM.run("rmdir /srv/export/removed");
    case.secret(
        "login",
        json!({"username": "WORKGROUP\\root", "password": format!("{PASSWORD}\n")}),
    );
    let with_secret = |name: &str, secret: &str, more| {
        let reference =
            json!({"csi": {"nodePublishSecretRef": {"name": secret, "namespace": case.name}}});
        persistent(
            &case,
            name,
            "smb",
            merged(json!({"source": format!("\\\\{ADDRESS}\\export")}), more),
            reference,
        )
    };
    case.secret(
        "wrong",
        json!({"username": "root", "password": "not-this-one"}),
    );
    case.secret(
        "options",
        json!({"username": "root,uid=7", "password": PASSWORD}),
    );
    let logins = [("wrong", "refuses the login"), ("options", "has a comma")];
    assert_all_refused_on(
        VM,
        &case,
        logins
            .map(|(name, cause)| (with_secret(name, name, json!({})), cause))
            .into(),
    );
    let wrong = vec![
        (
            json!({"source": format!("//{ADDRESS}/absent")}),
            "no such share",
        ),
        (json!({"subDir": "media\\..\\.."}), "has '..' in it"),
    ];
    assert_faults_are_explained(
        &case,
        "smb",
        &server,
        |name, more| with_secret(name, "login", more),
        wrong,
    );

    let volumes = [with_secret("rotated", "login", json!({"subDir": "media"}))];
    let pod = case.run("rotated", VM, &volumes);
    for (round, password) in [r#"a,,b 'c' "d" $e\ %f"#, "pässwörd-密码"]
        .into_iter()
        .enumerate()
    {
        let encoded = hex::encode(format!("{password}\n{password}\n"));
        VM.run(&format!(
            "perl -e 'print pack(\"H*\", \"{encoded}\")' | smbpasswd -s root"
        ));
        case.edit("Secret", "login", json!({"password": password}));
        let refreshes =
            r#"flexor_driver_calls_total{driver="flexor/smb",call="refresh",outcome="success"}"#;
        until(
            || (metric(&VM.metrics(), refreshes), pod.events()),
            |(count, _)| *count > Some(round as f64),
        );
        VM.run("systemctl restart smbd");
        becomes(
            || pod.try_exec(&format!("echo {round} >/data/round{round}")),
            Ok(String::new()),
        );
        case.run(&format!("new{round}"), VM, &volumes).delete();
    }
    pod.delete();
}
