//! Tests the ready-made driver `flexor/rclone`, against rclone's own S3 server.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use crate::{
    harness::{servers::ADDRESS, *},
    ready_made::*,
};

const SECRET_KEY: &str = "my-secret-key";

pub struct S3Server {
    address: String,
    folder: tempfile::TempDir,
    process: Option<Child>,
}

impl S3Server {
    pub fn new() -> Self {
        let address = TcpListener::bind((ADDRESS, 0))
            .unwrap()
            .local_addr()
            .unwrap()
            .to_string();
        let mut server = Self {
            address,
            folder: tempfile::tempdir().unwrap(),
            process: None,
        };
        fs::create_dir_all(server.path("media")).unwrap();
        fs::write(server.path("media/file"), "static").unwrap();
        server.start(SECRET_KEY);
        server
    }

    fn start(&mut self, key: &str) {
        self.stop();
        let mut command = Command::new(repository().join("target/tools/bin/rclone"));
        command.args([
            "serve",
            "s3",
            "--config=/dev/null",
            "--dir-cache-time=0",
            "--addr",
            &self.address,
        ]);
        command
            .args(["--auth-key", &format!("my-key-id,{key}")])
            .arg(self.folder.path());
        self.process = Some(command.stderr(Stdio::null()).spawn().unwrap());
        becomes(|| TcpStream::connect(&self.address).is_ok(), true);
    }

    fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.path().join("my-bucket").join(key)
    }

    fn read(&self, key: &str) -> String {
        fs::read_to_string(self.path(key)).unwrap_or_default()
    }

    /// The Secret's data. `more` has further lines, which replace earlier ones.
    pub fn config(&self, more: &str) -> Value {
        let keys = format!("access_key_id = my-key-id\r\nsecret_access_key={SECRET_KEY}");
        let own = format!(
            "[store]\ntype = s3\nprovider = Other\nenv_auth = false\nendpoint = http://{}\n{keys}",
            self.address
        );
        json!({"rclone.conf": format!("# Comment\n[other]\ntype = local\n\n{own}\n{more}")})
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Returns a static volume, with a Secret of the same name.
pub fn bucket(case: &Case, name: &str, remote: &str, secret: Value, more: Value) -> Value {
    case.secret(name, secret);
    let reference =
        json!({"csi": {"nodePublishSecretRef": {"name": name, "namespace": case.name}}});
    persistent(
        case,
        name,
        "rclone",
        json!({"remote": remote}),
        merged(reference, more),
    )
}

#[test]
fn each_claim_gets_a_prefix_and_its_deletion_takes_nothing_else() {
    let (case, server) = (with_driver(Case::new("buckets"), "rclone"), S3Server::new());
    let endpoint = format!("http://{}", server.address);
    let run = example(&case, "rclone", &[("https://s3.example", &endpoint)]);
    assert_eq!(
        run("cat /media/file; ! touch /media/new 2>/dev/null && echo precious >/data/file"),
        "static"
    );
    let volume = case.bound("rclone");
    case.delete("Pod", "rclone");
    assert_eq!(server.read(&format!("claims/{volume}/file")), "precious\n");
    let neighbour = format!("claims/{volume}0");
    fs::write(server.path(&neighbour), "other").unwrap();
    case.delete_claim("rclone");
    assert!(!server.path(&format!("claims/{volume}/file")).exists());
    assert_eq!(
        [server.read(&neighbour), server.read("media/file")],
        ["other", "static"]
    );

    let file = lab_folder().join(format!("shared/{}.conf", case.name));
    fs::write(&file, text(&server.config("")["rclone.conf"])).unwrap();
    assert_passes_check(
        "rclone",
        &format!(
            "-o remote=store:my-bucket --secret-file rclone.conf={}",
            file.display()
        ),
    );
}

#[test]
fn writes_outlast_a_killed_daemon_an_outage_and_a_change_of_keys() {
    let (case, mut server) = (with_driver(Case::new("uploads"), "rclone"), S3Server::new());
    let options = json!({"mountOptions": ["--vfs-write-back 1s"]});
    let volume = bucket(
        &case,
        "login",
        "store:/my-bucket/a \"b\" é/",
        server.config(""),
        options,
    );
    let pod = case
        .launch(
            "user",
            NODE2,
            &[volume],
            json!({"spec": {"securityContext": {"runAsUser": 1000}}}),
        )
        .running();
    let stored = |server: &S3Server, name| server.read(&format!("a \"b\" é/{name}"));
    let daemon = || NODE2.run(&format!("pgrep -f '^rclone mount.*{}'", pod.uid));

    pod.exec("ls /data");
    server.stop();
    pod.exec("echo cached >/data/first");
    NODE2.run(&format!("kill -KILL {}", daemon()));
    server.start(SECRET_KEY);
    pod.event("VolumeHealed");
    becomes(|| stored(&server, "first"), "cached\n");
    pod.shows("/data/first", "cached");

    let (before, new_key) = (daemon(), r#"new/"key\+"#);
    server.start(new_key);
    case.edit(
        "Secret",
        "login",
        server.config(&format!("secret_access_key = {new_key}")),
    );
    becomes(|| pod.try_exec("echo rotated >/data/second").is_ok(), true);
    becomes(|| stored(&server, "second"), "rotated\n");
    assert_eq!(daemon(), before);
    case.edit(
        "Secret",
        "login",
        server.config("endpoint = http://127.0.0.1:1"),
    );
    assert_has(
        &pod.event("RefreshFailed"),
        "only the keys of an S3 remote can change",
    );
    // A healing must not take the refused settings either.
    NODE2.run(&format!("kill -KILL {}", daemon()));
    becomes(|| pod.count_events("VolumeHealed"), 2);
    pod.shows("/data/second", "rotated");

    pod.exec("ls /data");
    server.stop();
    pod.exec("echo last >/data/third");
    pod.terminate();
    let name = format!("{}-login", case.name);
    becomes(|| pod.listed(&name)["call"]["text"].take(), "unmount");
    server.start(new_key);
    pod.delete();
    assert_eq!(stored(&server, "third"), "last\n");
}

#[test]
fn a_secret_cannot_name_a_program_a_file_or_the_nodes_identity() {
    let (case, server) = (
        with_driver(Case::new("refusals"), "rclone"),
        S3Server::new(),
    );
    let file = lab_folder().join(format!("shared/{}.conf", case.name));
    for (remote, more, cause) in [
        ("other:/etc", "", "has the type \"local\""),
        ("store:my-bucket", "env_auth = true", "may not have line 12"),
        (
            "store:my-bucket",
            "shared_credentials_file=/root/.aws/credentials",
            "may not have line 12",
        ),
        (
            "store:my-bucket",
            "global.metadata_mapper = id",
            "may not have line 12",
        ),
        (
            "store:my-bucket",
            "env_auth: true",
            "has no key = value in line 12",
        ),
        (
            "store:my-bucket",
            "region = a\renv_auth = true",
            "has no key = value in line 12",
        ),
        (
            "web:",
            "[web]\ntype = webdav\nbearer_token_command = id",
            "may not have line 14",
        ),
        ("absent:my-bucket", "", "has no section [absent]"),
        ("/etc", "", "write name:path"),
        (":local:/etc", "", "write name:path"),
        ("store,env_auth=true:my-bucket", "", "write name:path"),
        ("store:my-bucket/../other", "", "has '..' in it"),
        ("store:../other", "", "has '..' in it"),
        (
            "store:my-bucket -o endpoint=http://127.0.0.1:1",
            "",
            "names another server",
        ),
        (
            "store:my-bucket -o endpoint=http://127.0.0.1:1",
            "endpoint = http://127.0.0.1:1",
            "cannot be reached",
        ),
        ("store:absent", "", "no such bucket"),
        (
            "store:my-bucket",
            "secret_access_key = wrong-key",
            "refuses the login",
        ),
        (
            "store:my-bucket",
            "endpoint = http://127.0.0.1:1",
            "cannot be reached",
        ),
    ] {
        fs::write(&file, text(&server.config(more)["rclone.conf"])).unwrap();
        let options = format!(
            "--static -o remote={remote} --secret-file rclone.conf={}",
            file.display()
        );
        assert_has(&check("rclone", &options).unwrap_err(), cause);
    }
    let flag = bucket(
        &case,
        "flag",
        "store:my-bucket",
        server.config(""),
        json!({"mountOptions": ["daemon"]}),
    );
    let closed = inline("rclone", json!({}));
    assert_all_refused(
        &case,
        vec![
            (closed, "closed to inline volumes"),
            (flag, "mountOptions has 'daemon'"),
        ],
    );
}
