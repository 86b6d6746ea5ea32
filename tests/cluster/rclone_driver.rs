//! Tests the ready-made driver `flexor/rclone`, against rclone's own S3 server.
//! `src/tests/ready_made/rclone.rs` has its faults and its refusals.

use std::fs;

use crate::{
    harness::{s3::S3Server, servers::ADDRESS, *},
    ready_made::*,
};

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
    let (case, server) = (
        with_driver(Case::new("buckets"), "rclone"),
        S3Server::new(ADDRESS),
    );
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
            "-o remote=store:my-bucket -o endpoint={endpoint} --secret-file rclone.conf={}",
            file.display()
        ),
    );
}
