//! rclone's own S3 server. The cluster tests and `src/tests` both include this file.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use serde_json::{Value, json};

use super::becomes;

pub const RCLONE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/bin/rclone");
pub const SECRET_KEY: &str = "my-secret-key";

pub struct S3Server {
    pub address: String,
    folder: tempfile::TempDir,
    process: Option<Child>,
}

impl S3Server {
    /// Serves the bucket `my-bucket`, which has the object `media/file`.
    pub fn new(host: &str) -> Self {
        let address = TcpListener::bind((host, 0))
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

    pub fn start(&mut self, key: &str) {
        self.serve(&["s3", "--auth-key", &format!("my-key-id,{key}")]);
    }

    /// Serves the same files by this protocol, which comes first, and with this login.
    pub fn serve(&mut self, arguments: &[&str]) {
        self.stop();
        // The server also ends when the tests are killed.
        let mut command = Command::new("setpriv");
        command
            .args(["--pdeathsig", "KILL", RCLONE, "serve"])
            .args(arguments);
        command.args([
            "--config=/dev/null",
            "--dir-cache-time=0",
            "--addr",
            &self.address,
        ]);
        command.arg(self.folder.path());
        self.process = Some(command.stderr(Stdio::null()).spawn().unwrap());
        becomes(|| TcpStream::connect(&self.address).is_ok(), true);
    }

    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    pub fn path(&self, key: &str) -> PathBuf {
        self.folder.path().join("my-bucket").join(key)
    }

    pub fn read(&self, key: &str) -> String {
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
