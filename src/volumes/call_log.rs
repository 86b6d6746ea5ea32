//! Keeps the last calls that a volume's driver was given, for `kubectl flexor logs`.

use std::{
    collections::VecDeque,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_api::CallReport;

use super::{
    row::{Row, RowRecord},
    table::Table,
};
use crate::{
    host::supervisor::{End, Outcome},
    protocol::driver::Observer,
    state::volume::Publication,
    support::redact::Redactor,
};

const KEPT_CALLS: usize = 10;
const KEPT_OUTPUT_BYTES: usize = 600;

/// Each call, with the time at which it ended.
#[derive(Default)]
pub struct CallLog(VecDeque<(Instant, CallReport)>);

impl CallLog {
    fn push(&mut self, call: &CallReport) {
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

/// A call with no `target` is about the whole volume, and is logged for each of its pods.
pub fn observer(
    table: Arc<Table>,
    volume_id: &str,
    target: Option<&Path>,
    redactor: Redactor,
) -> Observer {
    let (volume_id, target): (String, Option<PathBuf>) =
        (volume_id.to_owned(), target.map(Into::into));
    Arc::new(
        move |arguments: &[&str], outcome: &Outcome, took: Duration| {
            // The Secret may have changed during the call.
            let key = target.as_deref().unwrap_or(volume_id.as_ref());
            let redactor = table
                .with_row(key, |row| row.redactor.clone())
                .unwrap_or_else(|| redactor.clone());
            let streams = [&outcome.stdout, &outcome.stderr]
                .map(|text| redactor.last_lines(text, KEPT_OUTPUT_BYTES));
            let call = CallReport {
                call: arguments.first().copied().unwrap_or_default().to_owned(),
                age_seconds: 0,
                milliseconds: took.as_millis().try_into().unwrap_or(u64::MAX),
                end: describe_end(&outcome.end),
                output: streams.join("\n").trim().to_owned(),
            };
            let is_user = |row: &mut Row| {
                (Publication::field(row).as_ref()).is_some_and(|own| own.volume_id == volume_id)
            };
            match &target {
                Some(target) => table.with_row(target, |row| row.calls.push(&call)),
                None => drop(table.with_rows(|_, row| is_user(row).then(|| row.calls.push(&call)))),
            }
        },
    )
}

fn describe_end(end: &End) -> String {
    match end {
        End::Exited(code) => format!("exit code {code}"),
        End::Signalled(signal) => format!("signal {signal}"),
        End::TimedOut => "timed out".to_owned(),
        End::NeverMounted => "mounted nothing in time".to_owned(),
        End::Overlapped => "not started, since an earlier call still ran".to_owned(),
        End::NotStarted { .. } => "not started".to_owned(),
    }
}
