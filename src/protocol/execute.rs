//! Runs a driver's program once. It adds what every protocol needs: the concurrency limit, the
//! deadline, the lock, a span and metrics.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use tracing::Instrument;

use super::{
    call::{Answer, CallError, Fault},
    concurrency,
    driver::Settings,
    reports,
};
use crate::{
    host::exec::supervisor::{End, Mounting, Outcome, Request},
    state::mount_files::MountFiles,
    support::fail_point,
    telemetry::metrics::CallLabels,
};

pub struct Execution<'a> {
    /// The call's name in errors and metrics.
    pub verb: &'a str,
    pub arguments: &'a [&'a str],
    pub timeout: Duration,
    /// The folder on which the call may start a daemon.
    pub mounts_on: Option<&'a Path>,
    pub is_command: bool,
    pub variables: BTreeMap<String, String>,
    /// Where the call finds `flexor tool`.
    pub tool_folder: Option<PathBuf>,
    /// The host's folders that the call has to see if it runs in a root.
    pub folders: Vec<PathBuf>,
}

impl<'a> Execution<'a> {
    pub fn command(verb: &'a str, arguments: &'a [&'a str], settings: &Settings) -> Self {
        Self {
            verb,
            arguments,
            timeout: settings.timeout,
            mounts_on: None,
            is_command: true,
            variables: BTreeMap::new(),
            tool_folder: None,
            folders: vec![],
        }
    }

    fn request(&self, settings: &Settings) -> Request {
        let Settings { layout, .. } = settings;
        let mounting = |folder: &Path| Mounting {
            folder: folder.to_owned(),
            // Many drivers reply Success to `mountdevice`, and do the work in `mount`.
            is_awaited: settings.verify_mount && self.verb == "mount",
            log_folder: MountFiles::of(layout, folder).in_memory,
            redactor: settings.redactor.clone(),
            secrets: MountFiles::of(layout, folder).secrets(),
            oom_ledger: layout.oom_ledger(),
            notice: (layout.calls_socket(), reports::daemon_ended(folder)),
        };
        Request {
            program: settings.program.executable.clone(),
            arguments: self.arguments.iter().map(ToString::to_string).collect(),
            environment: self.variables.clone(),
            timeout: self.timeout,
            lock: Some((settings.lock.clone(), self.verb.to_owned())),
            is_command: self.is_command,
            tool_folder: self.tool_folder.clone(),
            mount: self.mounts_on.map(mounting),
            root: None,
        }
    }

    /// Runs the program. `interpret` turns its exit code and output into a result, by the rules of
    /// the protocol.
    pub async fn run(
        self,
        settings: &Settings,
        interpret: impl FnOnce(&Outcome) -> Result<Option<Answer>, Fault>,
    ) -> Result<Option<Answer>, CallError> {
        let (
            verb,
            Settings {
                name,
                program,
                observer,
                ..
            },
        ) = (self.verb, settings);
        let error = |fault| CallError {
            driver: name.clone(),
            call: verb.to_owned(),
            fault,
        };
        let _permit = concurrency::take(name, &settings.namespace, verb)
            .await
            .ok_or_else(|| error(Fault::TooMany))?;
        let (began, span) = (
            Instant::now(),
            tracing::info_span!("driver_call", driver = %name, call = verb),
        );
        let run = program
            .runner
            .run_with_folders(self.request(settings), self.folders);
        let outcome = run.instrument(span.clone()).await;
        tracing::debug!(parent: &span, end = ?outcome.end, took = ?began.elapsed(), "called a driver");
        fail_point(verb);
        if let Some(observer) = observer {
            observer(
                if self.is_command {
                    std::slice::from_ref(&verb)
                } else {
                    self.arguments
                },
                &outcome,
                began.elapsed(),
            );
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

/// Says how the program ended, or returns the fault if it did not run to its end. `output` is the
/// redacted end of what it printed.
pub fn describe_end(outcome: &Outcome, timeout: Duration, output: &str) -> Result<String, Fault> {
    let (seconds, output) = (timeout.as_secs(), output.to_owned());
    Err(match outcome.end.clone() {
        End::Exited(code) => return Ok(format!("exit code {code}")),
        End::Signalled(signal) => return Ok(format!("signal {signal}")),
        End::TimedOut => Fault::TimedOut { seconds, output },
        End::NeverMounted => Fault::NeverMounted { seconds, output },
        End::Overlapped => Fault::Overlapped,
        End::NotStarted {
            errno: Some(libc::E2BIG),
            ..
        } => Fault::TooLarge,
        End::NotStarted { errno, message } => Fault::NotStarted { errno, message },
    })
}
