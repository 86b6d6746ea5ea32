//! Tests the ready-made drivers `flexor/nfs` and `flexor/smb`, against the kernel's NFS server and Samba.

use super::{
    shares::{ADDRESS, PASSWORD, Server},
    *,
};
use crate::{harness::claims::*, ready_made::*};

/// The other node has no mount helpers.
fn install(case: &str, name: &str, unit: &str) -> Case {
    let case = Case::exclusive(case);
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
        (json!({"subDir": "${pvc.metadata.name}"}), "are expanded"),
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
    let case = install("nfs", "nfs", "nfs-server");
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

fn as_user(user: u32, group: u32) -> Value {
    json!({"spec": {"securityContext": {"runAsUser": user, "runAsGroup": user, "fsGroup": group}}})
}

#[test]
fn nfs_works_where_the_server_squashes_root() {
    let _server = Server::nfs();
    VM.run(&format!(
        "mkdir -p /srv/squashed; cd /srv/squashed; install -d -o nobody claims; install -d -o 1001 -m 700 private
         echo '/srv/squashed {ADDRESS}(rw,root_squash,no_subtree_check)' >>/etc/exports"
    ));
    let case = install("squashed", "nfs", "nfs-server");
    let options =
        |folder: &str| json!({"server": ADDRESS, "share": "/srv/squashed", "subDir": folder});
    let request = |name: &str, folder: &str| {
        let class = merged(at_once_on(VM), json!({"parameters": options(folder)}));
        case.request(
            name,
            &case.class(name, "flexor/nfs", class),
            "1Mi",
            json!({}),
        );
    };
    request("closed", "");
    case.event("closed", "Under root_squash, it is the user nobody");
    case.delete(CLAIM, "closed");

    request("data", "claims/${pvc.metadata.name}");
    let volume = case.bound("data");
    let volumes = [
        claimed("data", "data"),
        merged(
            persistent(&case, "private", "nfs", options("private"), json!({})),
            json!({"name": "private"}),
        ),
    ];
    let pod = case
        .launch("user", VM, &volumes, as_user(1001, 2000))
        .running();
    pod.exec("cd /data; mkdir -m 700 db db/deep; touch db/f db/deep/g /private/own; chmod 0 db/deep; chmod 500 db");
    pod.event("change their owner or mode on the server");
    pod.delete();
    VM.run(&format!(
        "cd /srv/squashed; test -e private/own -a -e claims/data/{volume}/db/deep/g"
    ));
    case.delete_claim("data");
    assert_eq!(VM.run("ls -A /srv/squashed/claims/data"), "");

    let _stopped = Undo::after(
        VM,
        "systemctl mask --runtime --now rpc-statd; mount --bind /bin/false /usr/sbin/start-statd",
        "umount /usr/sbin/start-statd; systemctl unmask --runtime rpc-statd",
    );
    let old = persistent(
        &case,
        "old",
        "nfs",
        options(""),
        json!({"mountOptions": ["nfsvers=3"]}),
    );
    assert_all_refused_on(VM, &case, vec![(old, "NFSv3 needs rpc.statd")]);
}

#[test]
fn smb_takes_a_volume_of_csi_driver_smb_and_deletes_what_a_pod_made_read_only() {
    let _server = Server::samba();
    let case = install("staged", "smb", "smbd");
    let login = json!({"Username": "\u{feff}root\r\n", "password": format!("{PASSWORD}\r\n")});
    case.secret("login", login);
    kubectl(&format!(
        "-n {} create role login --verb get --resource secrets",
        case.name
    ));
    kubectl(&format!(
        "-n {} create rolebinding login --role login --serviceaccount flexor-system:flexor-agent",
        case.name
    ));
    let source = json!({"source": format!("//{ADDRESS}/export")});
    let mut volumes = vec![];
    for name in ["delete", "archive"] {
        let mut parameters = merged(
            source.clone(),
            json!({"subDir": "windows\\path", "onDelete": name}),
        );
        for purpose in ["provisioner", "node-stage"] {
            parameters[format!("csi.storage.k8s.io/{purpose}-secret-name")] = "login".into();
            parameters[format!("csi.storage.k8s.io/{purpose}-secret-namespace")] = json!(case.name);
        }
        let class =
            json!({"parameters": parameters, "mountOptions": ["dir_mode=0770", "file_mode=0600"]});
        case.request(
            name,
            &case.class(name, "flexor/smb", merged(at_once_on(VM), class)),
            "1Mi",
            json!({}),
        );
        volumes.push(claimed(name, name));
    }
    let [_, archived] = ["delete", "archive"].map(|name| case.bound(name));
    let pod = case
        .launch("user", VM, &volumes, as_user(1000, 1001))
        .running();
    let write = "for top in /delete /archive; do mkdir -p $top/db/deep; echo mine >$top/db/deep/f; done; stat -c %g:%a /delete/db/deep/f";
    assert_eq!(pod.exec(write), "1001:660");
    pod.delete();
    let pod = case.run("root", VM, &volumes);
    pod.exec("chmod -R a-w /delete /archive");
    pod.delete();
    ["delete", "archive"]
        .iter()
        .for_each(|name| case.delete_claim(name));
    assert_eq!(
        VM.run("cd /srv/export/windows/path; ls; cat */db/deep/f; rm -r /srv/export/windows"),
        format!("archived-{archived}\nmine")
    );

    let with = |name, more| persistent(&case, name, "smb", source.clone(), more);
    let faults = vec![
        (
            with("silent", json!({})),
            "for a guest, add guest to mountOptions",
        ),
        (
            with("guest", json!({"mountOptions": ["guest"]})),
            "refuses the login",
        ),
    ];
    assert_all_refused_on(VM, &case, faults);
}

#[test]
fn smb_serves_claims_takes_new_passwords_and_says_what_is_wrong() {
    let server = Server::samba();
    let case = install("smb", "smb", "smbd");
    assert_the_example_works(
        &case,
        "smb",
        &[
            ("smb.example", ADDRESS),
            ("my-user", "root"),
            ("my-password", PASSWORD),
        ],
    );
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
