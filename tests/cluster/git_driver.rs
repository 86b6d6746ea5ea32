//! Tests the ready-made driver `flexor/git` in containers. `src/tests/ready_made/git.rs` has its other tests.

use crate::{harness::*, ready_made::*};

#[test]
fn git_runs_its_example_and_its_links_work_in_a_container() {
    let case = with_driver(Case::new("git"), "git");
    let (_server, repository) = (serve_git(&case), "git://10.96.1.2/site.git");
    let run = example(
        &case,
        "git",
        &[("https://git.example/site.git", repository)],
    );
    assert_eq!(run("cat /data/page"), "second");
    assert_passes_check("git", &format!("-o repository={repository}"));
    let options = json!({"repository": repository, "revision": "draft", "directory": "x/site", "flexor.dev/refresh-seconds": "10"});
    let follower = case.run("follower", NODE1, &[inline("git", options)]);
    assert_eq!(follower.exec("cat /data/x/site/page"), "third");

    // This form of an address has no port, so it needs a node on which nothing listens on port 22.
    case.secret(
        "ssh",
        json!({"ssh-privatekey": "unread", "known_hosts": "unread"}),
    );
    let short = merged(
        inline("git", json!({"repository": "git@127.0.0.1:site.git"})),
        json!({"csi": {"nodePublishSecretRef": {"name": "ssh"}}}),
    );
    assert_all_refused(&case, vec![(short, "Connection refused")]);
    api::delete("Pod", &case.name, "");
    becomes(
        || NODES.map(|node| node.list("/var/lib/flexor-git").len()),
        [0; 2],
    );
}
