//! Tests NFS and CIFS volumes against the kernel's NFS server and Samba, which stop, hang and return.

use super::*;
use crate::live::app_and_db;

const SHARE: &str = include_str!("../../drivers/share.sh");
pub const ADDRESS: &str = "10.96.1.2";
pub const PASSWORD: &str = "s3cret, with a comma";

pub struct Server {
    unit: &'static str,
    ports: &'static str,
    /// The options of a volume on this server.
    options: Value,
}

impl Server {
    pub fn nfs() -> Self {
        VM.run(&format!(
            "mkdir -p /srv/export; echo '/srv/export {ADDRESS}(rw,no_root_squash,no_subtree_check)' >/etc/exports
             # A restarted server refuses to open files for this long.
             nfsconf --set nfsd grace-time 10; nfsconf --set nfsd lease-time 10"
        ));
        let source = format!("{ADDRESS}:/srv/export");
        Self {
            unit: "nfs-server",
            ports: "2049",
            options: json!({"type": "nfs", "source": source, "options": "hard"}),
        }
    }

    pub fn samba() -> Self {
        VM.run(&format!(
            "mkdir -p /srv/export; printf '%s\\n' [export] path=/srv/export writable=yes >/etc/samba/smb.conf
             printf '%s\\n' '{PASSWORD}' '{PASSWORD}' | smbpasswd -s -a root"
        ));
        let source = format!("//{ADDRESS}/export");
        Self {
            unit: "smbd",
            // mount.cifs tries the second port if the first does not answer.
            ports: "445, 139",
            // The client gives a silent server up after three echoes, which are a minute apart by default.
            options: json!({"type": "cifs", "source": source, "options": "echo_interval=10"}),
        }
    }

    /// Makes the server refuse connections until the result is dropped.
    pub fn stop(&self) -> Undo {
        let [stop, start] = ["stop", "start"].map(|verb| format!("systemctl {verb} {}", self.unit));
        Undo::after(VM, &stop, &start)
    }

    /// Makes the server silent until the result is dropped.
    pub fn hang(&self) -> Undo {
        let rule = format!(
            "nft 'table inet hang {{ chain in {{ type filter hook input priority 0; tcp dport {{ {} }} drop; }}; }}'",
            self.ports
        );
        Undo::after(VM, &rule, "nft delete table inet hang")
    }
}

/// Returns a volume of the server for each way to use a driver.
fn volumes_of(case: &Case, server: &Server) -> [(&'static str, Value); 4] {
    let [direct, supervised] = ["Direct", "Supervised"].map(|mode| {
        let name = mode.to_lowercase();
        let spec = json!({"kubeletPlugin": mode, "timeoutSeconds": 60});
        let driver = case.declare(&name, &script("", SHARE), spec).ready();
        let login = json!({"username": "root", "password": PASSWORD});
        case.create(
            "Secret",
            &name,
            json!({"type": driver.name, "stringData": login}),
        );
        driver
    });
    let native = |driver: &Driver, secret: &str| {
        merged(
            driver.native("data", server.options.clone()),
            json!({"flexVolume": {"secretRef": {"name": secret}}}),
        )
    };
    let inline = merged(
        direct.inline("data", server.options.clone()),
        json!({"csi": {"nodePublishSecretRef": {"name": "direct"}}}),
    );
    let claim = case.claim_with(
        "pv",
        inline["csi"]["volumeAttributes"].clone(),
        "1Gi",
        json!({
            "accessModes": ["ReadWriteMany"],
            "csi": {"nodePublishSecretRef": {"name": "direct", "namespace": case.name}},
        }),
    );
    [
        ("native", native(&direct, "direct")),
        ("supervised", native(&supervised, "supervised")),
        ("inline", inline),
        ("claim", claimed("data", &claim)),
    ]
}

fn survives_each_outage(name: &str, server: Server) {
    let case = Case::exclusive(name);
    VM.run(&format!("systemctl restart {}", server.unit));
    let volumes = volumes_of(&case, &server);
    let launch = |role: &str, (way, volume): &(&str, Value)| {
        let volumes = std::slice::from_ref(volume);
        case.launch(&format!("{role}-{way}"), VM, volumes, json!({}))
    };
    // This pod has the share in every way, and stays through both outages.
    let every_way = volumes
        .each_ref()
        .map(|(way, volume)| merged(volume.clone(), json!({"name": way})));
    let staying = case.run("staying", VM, &every_way);
    let assert_every_way_works = |word: &str| {
        let (ways, file) = (
            volumes.each_ref().map(|(way, _)| *way).join(" "),
            &case.name,
        );
        let write = format!(
            "set -e; for way in {ways}; do echo {word} | dd of=/$way/{file}-$way conv=fsync; done"
        );
        until(|| staying.try_exec(&write), Result::is_ok).unwrap();
        assert_eq!(
            VM.run(&format!("cat /srv/export/{file}-*")),
            [word; 4].join("\n")
        );
    };
    assert_every_way_works("first");
    let state = || staying.listed("inline")["state"].take();
    let other_volumes = [
        &app_and_db(&case, json!({}))[..],
        &[fuse_driver(&case).inline("fuse", json!({}))],
    ]
    .concat();

    for (kind, begin_outage) in [
        ("stop", Server::stop as fn(&Server) -> Undo),
        ("hang", Server::hang),
    ] {
        let leaving = volumes
            .each_ref()
            .map(|volume| launch(kind, volume))
            .map(Pod::running);
        let outage = begin_outage(&server);
        let late = launch(&format!("late-{kind}"), &volumes[2]);
        leaving[2].event("VolumeBroken");
        becomes(state, "Broken");
        late.event("FailedMount");
        leaving.iter().for_each(Pod::terminate);
        // A new agent must start without touching the mounts that do not answer.
        VM.replace_agent();
        let bystander = case.run(&format!("bystander-{kind}"), VM, &other_volumes);
        case.edit("ConfigMap", "app", json!({"color": kind}));
        bystander.exec("echo fine >/fuse/marker");
        bystander.shows("/config/color /fuse/marker", &format!("{kind}fine"));
        bystander.delete();
        // The kubelet itself looks at a native volume before it calls `unmount`, and may wait there.
        let [native, supervised, inline, claim] = leaving;
        [inline, claim].into_iter().for_each(Pod::delete);

        drop(outage);
        [native, supervised].into_iter().for_each(Pod::delete);
        assert_every_way_works(kind);
        becomes(state, "Ready");
        let late = late.running();
        assert!(!format!("{}{:?}", VM.agent_logs(), late.events()).contains(PASSWORD));
        late.delete();
    }
    staying.delete();
    becomes(|| VM.mounts(ADDRESS), Vec::<String>::new());
}

#[test]
fn nfs_volumes_survive_a_stopped_and_a_hung_server() {
    survives_each_outage("nfs", Server::nfs());
}

#[test]
fn cifs_volumes_survive_a_stopped_and_a_hung_server() {
    survives_each_outage("cifs", Server::samba());
}

#[test]
fn a_pod_whose_writes_have_not_reached_the_nfs_server_does_not_end_until_they_have() {
    let case = Case::exclusive("unsent");
    let server = Server::nfs();
    VM.run("systemctl restart nfs-server");
    let driver = case.install("share", "", SHARE);
    let volumes = [driver.inline("data", server.options.clone())];
    // NFS flushes at every close, also of a copy of the descriptor. So the shell starts no program, and
    // never redirects its output again.
    let writer = format!(
        "mkfifo /go; exec >/data/{}; : 4>/opened; read -r line </go
         echo precious; : 4>/written; read -r line </go",
        case.name
    );
    let container = merged(
        case.container(&volumes),
        json!({"command": ["sh", "-c", writer]}),
    );
    let spec = json!({"spec": {"containers": [container]}});
    let pod = case.launch("writer", VM, &volumes, spec).running();
    pod.shows("/opened", "");

    let outage = server.hang();
    pod.exec("echo >/go");
    pod.shows("/written", "");
    pod.terminate();
    pod.event("VolumeBroken");
    assert_eq!(driver.calls_of("unmount").len(), 0);
    drop(outage);
    pod.delete();
    assert_eq!(
        VM.run(&format!("cat /srv/export/{}", case.name)),
        "precious"
    );
}

#[test]
fn an_unmodified_cifs_driver_gets_jq_and_its_mount_helper_from_a_root() {
    let (case, server) = (Case::exclusive("cifs-root"), Server::samba());
    let (image, pack) = (
        format!("lab.local/{}:1", case.name),
        include_str!("../../drivers/root-image.sh"),
    );
    VM.run(&format!(
        "systemctl restart smbd; cat >/run/root-image <<'END_OF_SCRIPT'\n{pack}\nEND_OF_SCRIPT
         sh /run/root-image {image} 'mkdir -p sbin srv; mv bin/mount.cifs sbin; ln -s /host/srv/shared srv/shared' \\
           sh base64 basename dirname hostname jq mkdir mount mount.cifs umount | ctr --namespace k8s.io images import -"
    ));
    let _hidden = Undo::after(
        VM,
        "cd /usr; mv sbin/mount.cifs bin/jq .",
        "cd /usr; mv mount.cifs sbin; mv jq bin",
    );
    let on_vm = json!({"matchLabels": {"kubernetes.io/hostname": VM.name}});
    let spec =
        json!({"root": {"image": image}, "requires": ["jq", "mount.cifs"], "nodeSelector": on_vm});
    let script =
        script("", SHARE).replace(lab_folder().join("shared").to_str().unwrap(), "/srv/shared");
    let driver = case.declare("cifs", &script, spec).ready();
    case.secret("login", json!({"username": "root", "password": PASSWORD}));
    let volume = merged(
        driver.inline("data", server.options),
        json!({"csi": {"nodePublishSecretRef": {"name": "login"}}}),
    );
    let pod = case.run("user", VM, &[volume]);
    pod.exec(&format!("echo shared >/data/{}", case.name));
    pod.delete();
    assert_eq!(VM.run(&format!("cat /srv/export/{}", case.name)), "shared");
}
