//! The drivers in `manifests/drivers`. The cluster tests run their examples.

mod git;
mod loop_images;
mod options;
mod rclone;
mod rclone_faults;
mod rclone_prefix;
#[path = "../../../tests/servers/s3.rs"]
mod s3;

use std::{fs, path::Path};

use serde_json::{Value, json};

use super::{
    cluster::{Cluster, merged},
    driver::Driver,
    node::NAMESPACE,
    waiting::becomes,
};

/// Each node keeps the driver's data in its own folder.
pub const ON_EACH_NODE: &str = "$FLEXOR_NODE";
/// Both nodes keep it in the first one's folder.
const SHARED: &str = "node1";

/// The paths that the drivers use on a node. Here they lead into the node's folder.
const ON_THE_MACHINE: [&str; 5] = [
    "/var/lib/flexor-",
    "/var/log/",
    "/dev/disk/",
    "/sys/",
    "/run/udev/",
];

/// Installs `flexor/NAME` as it is shipped, but as `example/NAME`. Its data goes to `NAME` in a node's folder.
pub fn install(cluster: &Cluster, name: &str, node: &str) -> Driver {
    install_as(cluster, name, name, node, &[])
}

/// Installs `flexor/NAME` as `example/ALIAS`, with `files` added to its own.
fn install_as(cluster: &Cluster, name: &str, alias: &str, node: &str, files: &[Value]) -> Driver {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("manifests/drivers");
    let read = |file: &str| fs::read_to_string(folder.join(file)).unwrap();
    let store = format!("{}/{node}/", cluster.folder().display());
    for file in ["common", "share", "rclone-cache", name].map(|stem| format!("{stem}.sh")) {
        let script = ON_THE_MACHINE
            .iter()
            .fold(read(&file), |script, path| script.replace(path, "@STORE@"));
        assert!(!script.contains("/var/"));
        let script = script.replace("@STORE@", &store);
        let path = format!("configmaps/{NAMESPACE}/flexor-driver-scripts");
        cluster.api.apply(&path, json!({"data": {file: script}}));
    }
    let all: Vec<Value> = serde_saphyr::from_multiple(&read("drivers.yaml")).unwrap();
    let shipped = all
        .iter()
        .find(|own| own["spec"]["driver"] == format!("flexor/{name}"));
    let mut spec = merged(
        shipped.unwrap()["spec"].clone(),
        json!({"driver": format!("example/{alias}")}),
    );
    if ["git", "loop"].contains(&name) {
        assert!(spec["inlineVolumes"].is_null());
        spec["inlineVolumes"] = opening(name)["spec"]["inlineVolumes"].take();
    }
    spec["files"]
        .as_array_mut()
        .unwrap()
        .extend_from_slice(files);
    cluster
        .api
        .apply(&format!("flexdrivers/{alias}"), json!({"spec": spec}));
    Driver::new(cluster, alias).ready()
}

/// The patch with which the manual opens a driver to inline volumes.
fn opening(name: &str) -> Value {
    let manual = include_str!("../../../docs/reference/ready-made-drivers.md");
    let line = manual
        .lines()
        .find(|line| line.contains(&format!("kubectl patch flexdriver flexor-{name}")));
    serde_json::from_str(line.unwrap().split('\'').nth(1).unwrap()).unwrap()
}

/// A static volume that has only these options. Its PersistentVolume and its claim have this name.
fn persistent(
    cluster: &Cluster,
    name: &str,
    driver: &Driver,
    options: Value,
    more: Value,
) -> Value {
    let attributes = merged(json!({"size": null}), options);
    let spec = merged(json!({"csi": {"volumeAttributes": attributes}}), more);
    super::kubelet::claimed("data", &cluster.claim(name, driver, "8Mi", spec))
}

/// Serves the server's files with this protocol and a new certificate. Returns its CA, as Windows would save that.
fn serve_with_tls(cluster: &Cluster, server: &mut s3::S3Server, arguments: &[&str]) -> String {
    let (node, host) = (&cluster.nodes[0], server.address.split(':').next().unwrap());
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    let authority = node.run(&format!(
        "{new} -subj /CN=ca -keyout ca.key -out ca; cat ca
         {new} -subj /CN=site -keyout key -out cert -CA ca -CAkey ca.key -addext basicConstraints=CA:false -addext subjectAltName=IP:{host}"
    ));
    let [cert, key] =
        ["cert", "key"].map(|name| format!("--{name}={}/{name}", node.root.display()));
    server.serve(&[arguments, &[&cert, &key]].concat());
    format!("\u{feff}{}", authority.replace('\n', "\r\n"))
}

/// No name resolves after this, and no query leaves the machine. Only the test's own mounts change.
fn use_no_name_server(cluster: &Cluster) {
    cluster.nodes[0].run(
        "echo nameserver 127.0.0.99 >resolv.conf; mount --bind resolv.conf /etc/resolv.conf
         echo hosts: files >nsswitch.conf; mount --bind nsswitch.conf /etc/nsswitch.conf",
    );
}
