//! Keeps the last calls that a volume's driver was given, for `kubectl flexor logs`.

use std::{collections::VecDeque, time::Instant};

use flexor_api::CallReport;

const KEPT_CALLS: usize = 10;

/// Each call, with the time at which it ended.
#[derive(Default)]
pub struct CallLog(VecDeque<(Instant, CallReport)>);

impl CallLog {
    pub fn push(&mut self, call: &CallReport) {
        if self.0.len() == KEPT_CALLS {
            self.0.pop_front();
        }
        self.0.push_back((Instant::now(), call.clone()));
    }

    pub fn reports(&self) -> Vec<CallReport> {
        let aged = |(ended, call): &(Instant, CallReport)| CallReport {
            age_seconds: ended.elapsed().as_secs(),
            ..call.clone()
        };
        self.0.iter().map(aged).collect()
    }
}
