//! Status conditions, and the reason and message that describe a problem.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::abbreviate;

const MESSAGE_LIMIT: usize = 1024;

/// One aspect of the resource's state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect, such as Ready.
    #[serde(rename = "type")]
    pub kind: String,
    /// True or False.
    pub status: String,
    /// The cause, in one word that programs can match.
    pub reason: String,
    /// The cause and the remedy, for people.
    pub message: String,
    /// The metadata.generation that this condition describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// When the status last changed.
    pub last_transition_time: Time,
}

impl Condition {
    pub fn new(
        kind: &str,
        holds: bool,
        problem: Problem,
        generation: Option<i64>,
        now: Timestamp,
    ) -> Self {
        Self {
            kind: kind.to_owned(),
            status: if holds { "True" } else { "False" }.to_owned(),
            reason: problem.reason,
            message: problem.message,
            observed_generation: generation,
            // The API server stores whole seconds, so a finer time would never equal the stored
            // one.
            last_transition_time: Time(Timestamp::from_second(now.as_second()).unwrap_or(now)),
        }
    }

    pub fn holds(&self, kind: &str) -> bool {
        self.kind == kind && self.status == "True"
    }

    /// Keeps the earlier transition time when the status has not changed.
    pub fn keep_transition_time(mut self, earlier: &[Condition]) -> Self {
        if let Some(old) = earlier
            .iter()
            .find(|old| old.kind == self.kind && old.status == self.status)
        {
            self.last_transition_time = old.last_transition_time.clone();
        }
        self
    }
}

/// A reason and its message, as status and events show them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub reason: String,
    pub message: String,
}

impl Problem {
    pub fn new(reason: &str, message: impl ToString) -> Self {
        Self {
            reason: reason.to_owned(),
            message: abbreviate(&message.to_string(), MESSAGE_LIMIT),
        }
    }
}
