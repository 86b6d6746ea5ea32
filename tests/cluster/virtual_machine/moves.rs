//! Cuts the power of the old node, and of the new one, in each phase of a move.

use super::*;
use crate::{disruptive::moves::PHASES, harness::traveller::Traveller, ready_made::with_driver};

#[test]
fn no_power_cut_loses_a_synced_entry_or_leaves_a_copy() {
    let case = with_driver(Case::exclusive("vm-moves"), "local");
    let mut traveller = Traveller::start(
        &case,
        "log",
        &case.class("local", "flexor/local", json!({})),
    );
    // The machine is the new node in one move, and the old one in the next.
    for phase in PHASES.into_iter().flat_map(|own| [own; 2]) {
        traveller.leave();
        traveller.reaches(phase);
        lab(&["reboot", VM.name]);
        VM.wait_for_agent();
        traveller.arrive();
        traveller.assert_nothing_is_left_over();
    }
    traveller.delete();
}
