//! Runs a web server and a real image registry on the test cluster's network.

use std::{
    collections::HashMap,
    fs,
    io::Write,
    net::TcpListener,
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
};

use axum::{
    extract::Request,
    response::{IntoResponse, Response},
};
use sha2::{Digest, Sha256};

use super::{Value, api, becomes, json, lab, repository};

pub const ADDRESS: &str = "10.96.0.1";

pub fn sha256(content: &[u8]) -> String {
    hex::encode(Sha256::digest(content))
}

/// Starts an HTTP server that runs until the tests end. Returns its `host:port`.
pub fn serve(answer: impl Fn(Request) -> Response + Clone + Send + Sync + 'static) -> String {
    let listener = api::RUNTIME
        .block_on(tokio::net::TcpListener::bind((ADDRESS, 0)))
        .unwrap();
    let address = listener.local_addr().unwrap().to_string();
    api::RUNTIME.spawn(
        axum::serve(
            listener,
            axum::Router::new().fallback(move |request| std::future::ready(answer(request))),
        )
        .into_future(),
    );
    address
}

/// Maps each path to its content, if it is still served, and to the number of requests for it.
type Files = HashMap<String, (Option<Vec<u8>>, usize)>;

/// A file server. It looks only at the path of a request, so it also works as an HTTP proxy.
pub struct WebServer {
    pub address: String,
    files: Arc<Mutex<Files>>,
}

impl WebServer {
    pub fn start() -> Self {
        let files = Arc::new(Mutex::new(Files::new()));
        let shared = files.clone();
        let address = serve(move |request| {
            let mut files = shared.lock().unwrap();
            let (content, requests) = files
                .entry(request.uri().path()[1..].to_owned())
                .or_default();
            *requests += 1;
            content
                .clone()
                .ok_or(http::StatusCode::NOT_FOUND)
                .into_response()
        });
        Self { address, files }
    }

    /// Serves `content` under `name`. Returns the entry for a FlexDriver's `http` source.
    pub fn offer(&self, name: &str, content: &[u8]) -> Value {
        self.files
            .lock()
            .unwrap()
            .entry(name.to_owned())
            .or_default()
            .0 = Some(content.to_vec());
        json!({"url": format!("http://{}/{name}", self.address), "sha256": sha256(content)})
    }

    /// Stops serving a file. Returns the number of requests for it so far.
    pub fn withdraw(&self, name: &str) -> usize {
        let mut files = self.files.lock().unwrap();
        let (content, requests) = files.entry(name.to_owned()).or_default();
        *content = None;
        *requests
    }
}

/// Builds a .tar.gz archive. An entry whose content begins with `->` becomes a symlink.
pub fn archive(entries: &[(&str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(flate2::write::GzEncoder::new(
        vec![],
        flate2::Compression::fast(),
    ));
    for (path, content) in entries {
        let (mut header, link) = (tar::Header::new_old(), content.strip_prefix("->"));
        let content = if link.is_some() { "" } else { content };
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header
            .set_link_name_literal(link.unwrap_or_default())
            .unwrap();
        header.set_entry_type(if link.is_some() {
            tar::EntryType::Symlink
        } else {
            tar::EntryType::Regular
        });
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap().finish().unwrap()
}

/// Two registry servers that share one storage folder.
pub struct Registry {
    /// The address of the server that uses plain HTTP and needs no login.
    pub open: String,
    /// The address of the server that uses TLS. It accepts the user `robot` with the password
    /// `s3cret`.
    pub authenticated: String,
    /// The CA certificate of the TLS server, as PEM.
    pub ca_certificate: String,
    servers: Vec<Child>,
    _folder: tempfile::TempDir,
}

impl Registry {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().display().to_string();
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        let leaf = format!(
            "-CA ca -CAkey ca.key -addext basicConstraints=CA:false -addext subjectAltName=IP:{ADDRESS}"
        );
        let script = format!(
            "cd {root}; {new} -subj /CN=ca -keyout ca.key -out ca; {new} -subj /CN=registry -keyout key -out cert {leaf}; htpasswd -Bbc users robot s3cret"
        );
        lab(&["run", "sh", "-ec", &script]);
        let auth_config = json!({
            "http": {"tls": {"certificate": format!("{root}/cert"), "key": format!("{root}/key")}},
            "auth": {"htpasswd": {"realm": "test", "path": format!("{root}/users")}},
        });
        let [(open, first), (authenticated, second)] = [json!({}), auth_config].map(|more| {
            let address = TcpListener::bind((ADDRESS, 0)).unwrap().local_addr().unwrap().to_string();
            let config = json!({"version": 0.1, "http": {"addr": address}, "storage": {"filesystem": {"rootdirectory": root}}});
            let file = folder.path().join(&address);
            fs::write(&file, super::merged(config, more).to_string()).unwrap();
            let mut command = Command::new(repository().join("target/tools/bin/docker-registry"));
            let server = command.arg("serve").arg(file).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            becomes(|| std::net::TcpStream::connect(&address).is_ok(), true);
            (address, server)
        });
        Self {
            open,
            authenticated,
            ca_certificate: fs::read_to_string(folder.path().join("ca")).unwrap(),
            servers: vec![first, second],
            _folder: folder,
        }
    }

    /// Sends a request with curl, and returns the response's Location header.
    fn send(method: &str, url: &str, kind: &str, body: &[u8]) -> String {
        let mut curl = Command::new("curl");
        curl.args([
            "-fsS",
            "-X",
            method,
            "-H",
            &format!("Content-Type: {kind}"),
            "--data-binary",
            "@-",
            "-D",
            "-",
            url,
        ]);
        let mut curl = curl
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        curl.stdin.take().unwrap().write_all(body).unwrap();
        let headers = String::from_utf8(curl.wait_with_output().unwrap().stdout).unwrap();
        headers
            .lines()
            .find_map(|line| line.strip_prefix("Location: "))
            .expect(&headers)
            .to_owned()
    }

    /// Pushes a blob and returns its descriptor.
    pub fn push_blob(&self, kind: &str, content: &[u8]) -> Value {
        let (digest, binary) = (
            format!("sha256:{}", sha256(content)),
            "application/octet-stream",
        );
        let upload = Self::send(
            "POST",
            &format!("http://{}/v2/vendor/installer/blobs/uploads/", self.open),
            binary,
            b"",
        );
        Self::send("PUT", &format!("{upload}&digest={digest}"), binary, content);
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": content.len()})
    }

    /// Pushes a manifest or an index and returns its descriptor.
    pub fn push_manifest(&self, tag: &str, kind: &str, manifest: Value) -> Value {
        let kind = format!("application/vnd.oci.image.{kind}.v1+json");
        let body =
            super::merged(json!({"schemaVersion": 2, "mediaType": kind}), manifest).to_string();
        Self::send(
            "PUT",
            &format!("http://{}/v2/vendor/installer/manifests/{tag}", self.open),
            &kind,
            body.as_bytes(),
        );
        json!({"mediaType": kind, "digest": format!("sha256:{}", sha256(body.as_bytes())), "size": body.len()})
    }

    /// Pushes one image. Returns its descriptor, which names no platform.
    pub fn push_image(&self, tag: &str, platform: &Value, layers: &[Vec<u8>]) -> Value {
        let layers: Vec<Value> = layers
            .iter()
            .map(|layer| self.push_blob("layer.v1.tar+gzip", layer))
            .collect();
        let config = self.push_blob("config.v1+json", platform.to_string().as_bytes());
        self.push_manifest(tag, "manifest", json!({"config": config, "layers": layers}))
    }

    /// Pushes the index `vendor/installer:TAG`, and each architecture's image as
    /// `TAG-ARCHITECTURE`. The lowest layer comes first in each list.
    pub fn push(&self, tag: &str, images: &[(&str, Vec<Vec<u8>>)]) {
        let image = |(architecture, layers): &(&str, Vec<Vec<u8>>)| {
            let platform = json!({"os": "linux", "architecture": architecture});
            let image = self.push_image(&format!("{tag}-{architecture}"), &platform, layers);
            super::merged(image, json!({"platform": platform}))
        };
        self.push_manifest(
            tag,
            "index",
            json!({"manifests": images.iter().map(image).collect::<Vec<_>>()}),
        );
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        for server in &mut self.servers {
            server.kill().and_then(|()| server.wait()).unwrap();
        }
    }
}
