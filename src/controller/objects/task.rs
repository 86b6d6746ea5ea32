//! This file says how FlexTasks are stored.

use flexor_api::{Action, Ending, FlexTask, MAX_OPTION_BYTES, Problem, TaskPhase, option_bytes};

use crate::controller::{
    cache::{Stored, Term},
    keys::Key,
};

impl Stored for FlexTask {
    /// A node can write a status of any size.
    fn trim(&mut self) -> bool {
        if let Some(status) = &mut self.status {
            if option_bytes(&status.outputs) > MAX_OPTION_BYTES {
                status.error = Some("the agent reported more than 8 KiB of outputs".to_owned());
                (status.phase, status.outputs) = (TaskPhase::Failed, Default::default());
            }
            let custody = status.moving.as_mut().and_then(|own| own.custody.as_mut());
            for text in custody
                .into_iter()
                .flat_map(|own| [&mut own.id, &mut own.other_node])
            {
                *text = flexor_api::abbreviate(text, 253);
            }
            let error = match status.phase {
                TaskPhase::Succeeded => None,
                TaskPhase::Failed => Some(status.error.take().unwrap_or_default()),
                TaskPhase::Running => status.error.take(),
            };
            // Only a copy's progress gets events, so no other wakes a plan.
            let progress = status
                .progress
                .take()
                .filter(|_| self.spec.action.is_copy());
            [status.error, status.progress] =
                [error, progress].map(|own| own.map(|text| Problem::new("", text).message));
        }
        true
    }

    /// The node is a term of the tasks that hold a slot of their own there.
    fn terms(&self, add: &mut dyn FnMut(Term)) {
        add(Term::Owner(&self.spec.owner));
        let (action, of_attempts) = (self.spec.action, [false, true].map(Action::making));
        if action.ending() == Ending::FirstResult
            && !of_attempts.contains(&action)
            && !action.is_copy()
        {
            add(Term::Node(&self.spec.node));
        }
    }

    fn keys(&self) -> Vec<Key> {
        Vec::from_iter(Key::of_owner(&self.spec.owner))
    }

    fn lane(&self) -> &str {
        self.spec.action.name()
    }
}
