//! Only nodes have the drivers, so a planner gives each call of a driver to an agent, as a FlexTask.

mod board;
mod confirm;
mod placement;
mod quota;

pub use self::{
    board::{Board, provisioning_task, task_name},
    confirm::Subject,
    placement::{can_call, capabilities_on, is_gone, is_inside, missing_labels, remedy_for},
    quota::{Reservations, Room},
};
