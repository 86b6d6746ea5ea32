//! Whatever fails under `flexor/rclone`, stored bytes stay, and written ones reach the server.

use std::{
    fs,
    io::Read,
    process::{Child, Command, Stdio},
};

use serde_json::json;

use super::{
    rclone::{bucket, daemon, start},
    s3::{RCLONE, S3Server, SECRET_KEY},
};
use crate::tests::{
    cluster::Cluster,
    node::try_run,
    pod::{Pod, private_cluster},
    waiting::{becomes, until},
};

const NEW_KEY: &str = "new-secret-key";
const NAME: &str = "a b/log é";
/// The cached copy of that object, from the node's folder.
const CACHED: &str = "state/mounts/*/state/cache/vfs/*/my-bucket/media/a?b/log*";

struct Writer(Child);

impl Drop for Writer {
    fn drop(&mut self) {
        // This closes the script's input first.
        self.0.wait().unwrap();
    }
}

/// The fields are dropped in this order.
struct Bucket {
    pod: Pod,
    cluster: Cluster,
    server: S3Server,
    /// What the object holds at first.
    stored: String,
    /// The object's folder inside the volume.
    prefix: &'static str,
}

impl Bucket {
    fn mount() -> Self {
        Self::mount_at("store:my-bucket/media", "")
    }

    fn mount_at(remote: &str, prefix: &'static str) -> Self {
        let cluster = private_cluster();
        let (driver, server) = start(&cluster);
        let stored = "stored.\n".repeat(1 << 17);
        fs::create_dir(server.path("media/a b")).unwrap();
        fs::write(server.path(&format!("media/{NAME}")), &stored).unwrap();
        cluster.api.secret("storage/login", server.config(""));
        let volume = bucket(
            &cluster,
            "login",
            &driver,
            json!({"remote": remote}),
            Some("vfs-write-back=100ms"),
        );
        let pod = cluster.run("user", &[volume]);
        pod.exec(&format!("stat 'data/{prefix}{NAME}'"));
        Self {
            pod,
            cluster,
            server,
            stored,
            prefix,
        }
    }

    /// Runs a script that has the object open as descriptor 3. The file stays open until the result is dropped.
    fn write(&self, redirection: &str, script: &str) -> Writer {
        let script = format!("exec 3{redirection}\"$0\"; {script}; echo; read -r _");
        let mut command = Command::new("sh");
        command
            .args(["-ec", &script])
            .arg(self.pod.target("login").join(self.prefix).join(NAME));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        Writer(child)
    }

    fn kill_daemon(&self) {
        self.cluster.nodes[0].run(&format!("kill -KILL {}", daemon(&self.cluster)));
    }

    fn correct_keys(&self) {
        let config = self
            .server
            .config(&format!("secret_access_key = {NEW_KEY}"));
        self.cluster.api.secret("storage/login", config);
    }

    /// Ends the daemon, the mounts and all that was in memory. `damage` is a script for what the disk has lost.
    fn cut_power(&mut self, damage: &str) {
        let pid = daemon(&self.cluster);
        self.cluster.while_agent_is_down(0, |cluster| {
            let node = &cluster.nodes[0];
            node.run(&format!("kill -KILL {pid}"));
            // The supervisor writes this file last, and may not have written it before.
            becomes(|| node.run("grep -qs '\"end\"' run/mounts/*/daemon.json || echo running"), "");
            node.run(&format!(
                r#"for point in $(readlink -f state/pods/*/volumes/*~bucket)/login "$(readlink -f kubelet/pods/*/volumes/*/login)/mount"; do
                   umount --lazy --no-canonicalize "$point" || :; done; rm -r run/mounts; {damage}"#
            ));
        });
    }

    /// Waits until the object has what it had and this tail. It may never have anything else.
    #[track_caller]
    fn assert_gets(&self, tail: &str) {
        let look = || {
            let now = self.server.read(&format!("media/{NAME}"));
            assert!(!now.contains('\0'), "stored bytes were replaced by zeros");
            now.strip_prefix(&self.stored).map(str::to_owned)
        };
        becomes(look, Some(tail.to_owned()));
    }

    /// Waits for the file that is uploaded beside the object, which must be as it was.
    #[track_caller]
    fn recovered(&self) -> String {
        self.pod.end();
        self.assert_gets("");
        let mut names = fs::read_dir(self.server.path("media/a b"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        fs::read_to_string(
            names
                .find(|name| name.to_str().unwrap().contains("é.recovered-"))
                .unwrap(),
        )
        .unwrap()
    }
}

#[test]
fn an_append_to_an_open_file_survives_a_dead_daemon_and_refused_keys() {
    for (remote, prefix) in [("store:my-bucket", "media/"), ("store:my-bucket/media", "")] {
        let mut bucket = Bucket::mount_at(remote, prefix);
        let file = bucket.write(">>", "echo one >&3; echo two >&3");
        bucket.server.start(NEW_KEY);
        bucket.kill_daemon();
        drop(file);
        bucket.pod.event("needs bytes from the server");
        bucket.correct_keys();
        bucket.assert_gets("one\ntwo\n");
        bucket.pod.delete();
    }
}

#[test]
fn an_append_that_was_closed_under_stale_keys_is_uploaded_and_its_pod_ends() {
    for ends_first in [false, true] {
        let mut bucket = Bucket::mount();
        bucket.server.start(NEW_KEY);
        drop(bucket.write(">>", "echo late >&3"));
        bucket.pod.event("needs bytes from the server");
        if ends_first {
            bucket.pod.terminate();
            bucket.pod.event("FailedUnmount");
        }
        bucket.correct_keys();
        bucket.assert_gets("late\n");
        bucket.pod.delete();
    }
}

#[test]
fn a_terminating_pod_outlasts_its_daemon_and_its_node() {
    for cuts_power in [false, true] {
        let mut bucket = Bucket::mount();
        let file = bucket.write(">>", "echo last >&3");
        bucket.server.stop();
        bucket.pod.exec("echo new >data/new");
        match cuts_power {
            true => bucket.cut_power(""),
            false => bucket.kill_daemon(),
        }
        drop(file);
        bucket.pod.terminate();
        bucket.pod.event("FailedUnmount");
        bucket.server.start(SECRET_KEY);
        bucket.pod.delete();
        bucket.assert_gets("last\n");
        assert_eq!(bucket.server.read("media/new"), "new\n");
        assert!(bucket.cluster.nodes[0].list("state/leftovers").is_empty());
    }
}

#[test]
fn a_file_that_a_power_cut_has_damaged_is_uploaded_beside_its_object() {
    let metadata = CACHED.replace("/vfs/", "/vfsMeta/");
    for damage in [
        format!("fallocate --punch-hole --length 64K {CACHED}"),
        format!("fallocate --zero-range --length 64K {CACHED}"),
        format!("truncate --size 0 {metadata}"),
    ] {
        let mut bucket = Bucket::mount();
        // The read brings the whole object into the cache, and the close records that.
        let file = bucket.write(">>", r#"echo last >&3; cat "$0" >/dev/null"#);
        bucket.server.stop();
        drop(file);
        until(
            || bucket.cluster.nodes[0].run(&format!("cat {metadata}")),
            |text| text.matches(r#""Size": 1048581"#).count() == 2,
        );
        bucket.cut_power(&damage);
        bucket.server.start(SECRET_KEY);
        assert!(bucket.recovered().ends_with("stored.\nlast\n"), "{damage}");
    }
}

#[test]
fn an_overwrite_that_was_cut_off_is_not_mixed_with_the_object() {
    let bucket = Bucket::mount();
    let file = bucket.write(
        "<>",
        "printf new >&3; printf new | dd bs=1 seek=499997 conv=notrunc status=none >&3",
    );
    bucket.kill_daemon();
    drop(file);
    assert_eq!(&bucket.recovered()[500_000..500_003], "new");
}

#[test]
fn a_cache_that_cannot_be_read_keeps_its_pod() {
    let mut bucket = Bucket::mount();
    let file = bucket.write(">>", "echo last >&3");
    bucket.cut_power("cd state/mounts/*/state/cache; mv vfsMeta away");
    drop(file);
    bucket.pod.terminate();
    bucket.pod.event("cannot be read");
    bucket.cluster.nodes[0].run("cd state/mounts/*/state/cache; mv away vfsMeta");
    bucket.pod.delete();
    bucket.assert_gets("last\n");
}

#[test]
fn a_clean_file_is_fetched_again_after_a_power_cut() {
    let mut bucket = Bucket::mount();
    drop(bucket.write(">>", "echo one >&3"));
    let metadata = format!("cat {}", CACHED.replace("/vfs/", "/vfsMeta/"));
    until(
        || bucket.cluster.nodes[0].run(&metadata),
        |text| text.contains(r#""Dirty": false"#),
    );
    // A file that is not uploaded makes the pod's end start a new daemon on this cache.
    let node = bucket.cluster.nodes[0].root.clone();
    bucket.server.stop();
    bucket.pod.exec("echo new >data/new");
    bucket.cut_power(&format!("fallocate --punch-hole --length 64K {CACHED}"));
    bucket.pod.terminate();
    let cached = || try_run(&node, &format!("ls {CACHED}")).is_ok();
    becomes(cached, false);
    bucket.server.start(SECRET_KEY);
    bucket.pod.delete();
    bucket.assert_gets("one\n");
}

#[test]
fn truncated_bytes_do_not_come_back() {
    let bucket = Bucket::mount();
    let file = bucket.write(">", r#"truncate --size 4096 "$0""#);
    bucket.kill_daemon();
    drop(file);
    assert_eq!(bucket.recovered(), "\0".repeat(4096));
}

#[test]
fn a_pod_finishes_its_uploads_with_a_new_webdav_password() {
    let cluster = private_cluster();
    let (driver, mut server) = start(&cluster);
    let serve = |server: &mut S3Server, password: &str| {
        server.serve(&["webdav", "--user", "me", "--pass", password]);
        let obscured =
            cluster.nodes[0].run(&format!("{RCLONE} --config /dev/null obscure {password}"));
        json!({"rclone.conf": format!("[store]\ntype = webdav\nurl = http://{}\nuser = me\npass = {obscured}", server.address)})
    };
    cluster
        .api
        .secret("storage/login", serve(&mut server, "first"));
    let volume = bucket(
        &cluster,
        "login",
        &driver,
        json!({"remote": "store:my-bucket/media"}),
        Some("vfs-write-back=100ms"),
    );
    let pod = cluster.run("user", &[volume]);
    pod.exec("ls data/");
    let corrected = serve(&mut server, "second");
    pod.exec("echo new >data/new");
    cluster.api.secret("storage/login", corrected);
    pod.event("RefreshFailed");
    pod.delete();
    assert_eq!(server.read("media/new"), "new\n");
}
