//! Kills the agent at each step of a healing.

use super::{fail_points::at_every_step, *};

#[test]
fn a_healing_is_finished_after_a_kill_at_any_step() {
    let case = Case::exclusive("heal-steps");
    let pod = case.run(
        "user",
        NODE1,
        &[case.bindfs_driver().inline("data", json!({}))],
    );
    let kill = case.kill_script("user", "data");
    while_agent_is_stopped(NODE1, || drop(NODE1.run(&kill)));
    pod.shows("/data/marker", "here");
    let steps = at_every_step(|_| {
        NODE1.run(&kill);
        pod.shows("/data/marker", "here");
    });
    // A healing that was interrupted may still be ending when the next one begins, and then its last step counts twice.
    let mut steps = Vec::from_iter(steps.split(", "));
    steps.dedup();
    assert_eq!(steps, ["mount", "healed on the host"]);
    assert_eq!(NODE1.run(&format!("pgrep -cf '^bindfs.*{}'", pod.uid)), "1");
    pod.delete();
}
