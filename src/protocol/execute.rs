//! Runs a driver's program once. It adds what every protocol needs: the concurrency limit, the
//! deadline, the lock, a span and metrics.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use tracing::Instrument;

use super::{
    call::{Answer, CallError, Fault},
    concurrency,
    driver::Settings,
    reports,
};
use crate::{host::supervisor::Outcome, support::fail_point, telemetry::metrics::CallLabels};

pub struct Execution<'a> {
    /// The call's name in errors and metrics.
    pub verb: &'a str,
    pub arguments: &'a [&'a str],
    pub timeout: Duration,
    /// If set, the call lasts until a daemon that the driver started has mounted on this folder.
    pub mounts_on: Option<&'a Path>,
}

impl Execution<'_> {
    /// Runs the program. `interpret` turns its exit code and output into a result, by the rules of
    /// the protocol.
    pub async fn run(
        self,
        settings: &Settings,
        interpret: impl FnOnce(&Outcome) -> Result<Option<Answer>, Fault>,
    ) -> Result<Option<Answer>, CallError> {
        let Self {
            verb,
            arguments,
            timeout,
            mounts_on,
        } = self;
        let Settings {
            name,
            executable,
            runner,
            observer,
            ..
        } = settings;
        let error = |fault| CallError {
            driver: name.clone(),
            call: verb.to_owned(),
            fault,
        };
        let _permit = concurrency::take(name, &settings.namespace, verb)
            .await
            .ok_or_else(|| error(Fault::TooMany))?;
        let waiting = mounts_on
            .filter(|_| settings.verify_mount)
            .map(|folder| runner.awaiting_mount_on(folder));
        let owned = arguments.iter().map(ToString::to_string).collect();
        let (began, span) = (
            Instant::now(),
            tracing::info_span!("driver_call", driver = %name, call = verb),
        );
        let run = waiting.as_ref().unwrap_or(runner).run(
            executable,
            owned,
            timeout,
            Some((&settings.lock, verb)),
        );
        let outcome = run.instrument(span.clone()).await;
        tracing::debug!(parent: &span, end = ?outcome.end, took = ?began.elapsed(), "called a driver");
        fail_point(verb);
        if let Some(observer) = observer {
            observer(arguments, &outcome, began.elapsed());
        }
        let result = interpret(&outcome);
        let outcome = match &result {
            Ok(Some(_)) => "success",
            Ok(None) => "not_supported",
            Err(Fault::TimedOut { .. } | Fault::NeverMounted { .. }) => "timeout",
            Err(_) => "failure",
        };
        reports::call(
            CallLabels {
                driver: name.to_string(),
                call: verb.to_owned(),
                outcome: outcome.to_owned(),
            },
            began.elapsed(),
        );
        result.map_err(error)
    }
}
