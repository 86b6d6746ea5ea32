//! Pauses on cgroup v2, and a copy between two kernels.

use super::*;
use crate::{disruptive::copies::Source, ready_made::with_driver};

#[test]
fn no_kill_leaves_a_pod_paused() {
    let case = with_driver(Case::exclusive("vm-pauses"), "local");
    Source::start(&case, VM, 40).outlasts_kills_in_the_pause(NODE1);
}
