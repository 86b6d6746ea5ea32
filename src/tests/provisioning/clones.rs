//! Claims that are copies of other claims.

use super::*;

pub fn clone_of(source: &str, more: Value) -> Value {
    json!({"spec": merged(json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": source}}), more)})
}

#[test]
fn a_driver_clones_beside_the_source_which_stays_until_then() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let source = storage.bound("source");
    storage.set(&format!("store/{}@node1/data", source.volume), true);
    storage.set("hold-clone", true);
    let clone = storage.claim("clone", "node1", clone_of("source", json!({})));
    becomes(|| storage.driver.calls(), "node1:provision node1:clone");
    cluster.api.delete(&source.path);
    storage.settle();
    assert_eq!(
        source.get()["metadata"]["finalizers"],
        json!(["provisioner.storage.kubernetes.io/cloning-protection"])
    );

    // The claim's author can remove a finalizer, and that must not pull the data from under the copy.
    cluster
        .api
        .apply(&source.path, json!({"metadata": {"finalizers": null}}));
    source.edit_volume(json!({"status": {"phase": "Released"}}));
    storage.settle();
    assert!(!storage.driver.calls().contains("node1:delete"));
    storage.set("hold-clone", false);
    assert_eq!(
        clone.bind()["metadata"]["annotations"]["flexor.dev/home-node"],
        "node1"
    );
    source.wait_until_volume_is_gone();
    assert_eq!(storage.folders(), [format!("{}@node1", clone.volume)]);
    assert!(
        storage
            .driver
            .home(&format!("store/{}@node1/data", clone.volume))
            .exists()
    );

    let others = json!(["example.com/backup"]);
    cluster
        .api
        .apply(&clone.path, json!({"metadata": {"finalizers": others}}));
    storage
        .claim("again", "node1", clone_of("clone", json!({})))
        .bind();
    becomes(|| clone.get()["metadata"]["finalizers"].take(), others);
}

#[test]
fn a_source_has_to_be_the_claims_own_and_fit_the_clone() {
    let cluster = Cluster::start();
    let storage = Storage::new(&cluster);
    let (source, victim) = (storage.bound("source"), storage.bound("other/victim"));
    storage.claim(
        "thief",
        "node1",
        json!({"spec": {"volumeName": victim.volume}}),
    );
    storage.claim("pending", "", json!({}));
    for (name, source, more, cause) in [
        ("a", "thief", json!({}), "it is not bound yet"),
        ("b", "pending", json!({}), "it is not bound yet"),
        ("c", "victim", json!({}), "not found in this namespace"),
        (
            "e",
            "source",
            json!({"volumeMode": "Block"}),
            "another volumeMode",
        ),
        (
            "f",
            "source",
            json!({"resources": {"requests": {"storage": "1M"}}}),
            "larger than this claim's request",
        ),
    ] {
        storage
            .claim(name, "node1", clone_of(source, more))
            .event(cause);
    }
    assert!(
        !storage.driver.calls().contains("clone")
            && source.get()["metadata"]["finalizers"].is_null()
    );
}
