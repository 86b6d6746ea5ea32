//! One call of a driver, from its arguments to a reply or a readable error.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    redact::Redactor,
    reply::{self, Reply, Status, WrongType},
    reports,
    slots::{self, MOST_CALLS},
};
use crate::{
    api::{Capabilities, DriverName},
    host::{
        disk::Disks,
        runner::Runner,
        supervisor::{End, KEPT_BYTES, Outcome},
    },
    support::{fail_point, metrics::CallLabels},
};

const WAIT_FOR_ATTACH_TIMEOUT: Duration = Duration::from_secs(600);

/// Sees each call as it ends: its arguments, its outcome and the time that it took.
pub type Observer = Arc<dyn Fn(&[&str], &Outcome, Duration) + Send + Sync>;

/// A driver's executable, and how to run it.
#[derive(Clone)]
pub struct Driver {
    pub name: DriverName,
    pub executable: PathBuf,
    pub capabilities: Capabilities,
    pub timeout: Duration,
    pub verify_mount: bool,
    pub runner: Arc<Runner>,
    pub observer: Option<Observer>,
}

/// Calls a driver about one volume.
#[derive(Clone)]
pub struct Caller {
    pub driver: Driver,
    /// The file that keeps these calls from overlapping, even across a restart of the agent.
    pub lock: PathBuf,
    pub redactor: Redactor,
    /// The volume's, or empty. Each namespace has its own limit of calls.
    pub namespace: String,
}

/// Every text in it has been redacted.
#[derive(Debug, thiserror::Error)]
#[error("{driver} {call} {fault}")]
pub struct CallError {
    pub driver: DriverName,
    pub call: String,
    pub fault: Fault,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("failed: {0}")]
    Refused(String),
    #[error(
        "replied with the status {status:?}, but only \"Success\" and \"Not supported\", spelled so, pass: {message}"
    )]
    UnknownStatus { status: String, message: String },
    #[error("replied Success but ended with {end}, and must exit with 0. Its output: {output}")]
    Contradiction { end: String, output: String },
    #[error(
        "ended with {end} and printed no JSON reply, such as {{\"status\":\"Success\"}}. Its output: {output}"
    )]
    NoReply { end: String, output: String },
    #[error("gave a reply in which {0}")]
    Malformed(WrongType),
    #[error(
        "did not finish in {seconds} s and was killed: fix the driver, or raise timeoutSeconds. Its output: {output}"
    )]
    TimedOut { seconds: u64, output: String },
    #[error(
        "replied Success, but the process that it left running mounted nothing in {seconds} s and was killed: raise \
             timeoutSeconds, or set verifyMount: false if it is not meant to mount. Its output: {output}"
    )]
    NeverMounted { seconds: u64, output: String },
    #[error("was not started, since an earlier call for this volume still runs")]
    Overlapped,
    #[error(
        "was not started, since its options and secrets exceed the kernel's limit of 128 KiB for an argument"
    )]
    TooLarge,
    #[error(
        "was not started, since {MOST_CALLS} such calls of this driver are running for this namespace on the node: find out why they hang"
    )]
    TooMany,
    #[error(
        "ended with {end} and printed so much that only the first and last 256 KiB were read, with no reply in them: \
             make the reply short, and print it last"
    )]
    Flooded { end: String },
    #[error("could not be started: {message}")]
    NotStarted { errno: Option<i32>, message: String },
}

/// A reply of Success.
#[derive(Default)]
pub struct Answer {
    pub reply: Reply,
    /// The redacted end of the output, for when the success turns out to be false.
    pub output: String,
}

impl Caller {
    pub fn disks(&self) -> Disks<'_> {
        Disks { runner: &self.driver.runner, lock: &self.lock }
    }

    /// Makes a call. `None` means "Not supported".
    pub async fn call(&self, arguments: &[&str]) -> Result<Option<Answer>, CallError> {
        let Driver { name, executable, runner, observer, .. } = &self.driver;
        let call = arguments[0];
        let timeout = if call == "waitforattach" {
            WAIT_FOR_ATTACH_TIMEOUT.max(self.driver.timeout)
        } else {
            self.driver.timeout
        };
        let _slot = slots::take(name, &self.namespace, call).await.ok_or_else(|| CallError {
            driver: name.clone(),
            call: call.to_owned(),
            fault: Fault::TooMany,
        })?;
        let began = Instant::now();
        let outcome = runner
            .run(
                executable,
                arguments.iter().map(ToString::to_string).collect(),
                timeout,
                Some((&self.lock, call)),
            )
            .await;
        tracing::debug!(driver = %name, call, end = ?outcome.end, took = ?began.elapsed(), "called a driver");
        fail_point(call);
        if let Some(observer) = observer {
            observer(arguments, &outcome, began.elapsed());
        }
        let verdict = interpret(&outcome, timeout, &self.redactor);
        let outcome = match &verdict {
            Ok(Some(_)) => "success",
            Ok(None) => "not_supported",
            Err(Fault::TimedOut { .. } | Fault::NeverMounted { .. }) => "timeout",
            Err(_) => "failure",
        };
        reports::call(
            CallLabels { driver: name.to_string(), call: call.to_owned(), outcome: outcome.to_owned() },
            began.elapsed(),
        );
        verdict.map_err(|fault| CallError { driver: name.clone(), call: call.to_owned(), fault })
    }
}

fn interpret(outcome: &Outcome, timeout: Duration, redactor: &Redactor) -> Result<Option<Answer>, Fault> {
    let output = output_tail(outcome, redactor);
    let end = match &outcome.end {
        End::Exited(code) => format!("exit code {code}"),
        End::Signalled(signal) => format!("signal {signal}"),
        End::TimedOut => return Err(Fault::TimedOut { seconds: timeout.as_secs(), output }),
        End::NeverMounted => return Err(Fault::NeverMounted { seconds: timeout.as_secs(), output }),
        End::Overlapped => return Err(Fault::Overlapped),
        End::NotStarted { errno: Some(libc::E2BIG), .. } => return Err(Fault::TooLarge),
        End::NotStarted { errno, message } => {
            return Err(Fault::NotStarted { errno: *errno, message: message.clone() });
        }
    };
    let exited_cleanly = outcome.end == End::Exited(0);
    let Some(reply) = reply::find(&outcome.stdout, &outcome.stderr, exited_cleanly) else {
        let is_cut = outcome.stdout.len().max(outcome.stderr.len()) > 2 * KEPT_BYTES;
        return Err(if is_cut { Fault::Flooded { end } } else { Fault::NoReply { end, output } });
    };
    let reply = reply.map_err(Fault::Malformed)?;
    match &reply.status {
        Status::NotSupported => Ok(None),
        Status::Success if exited_cleanly => Ok(Some(Answer { reply, output })),
        Status::Success => Err(Fault::Contradiction { end, output }),
        Status::Failure(status) => {
            let message = explanation(&reply, outcome, redactor).unwrap_or(output);
            Err(match status.to_lowercase().as_str() {
                "success" | "not supported" => Fault::UnknownStatus { status: status.clone(), message },
                _ => Fault::Refused(message),
            })
        }
    }
}

/// The reply's message, and what a helper such as `mount` said on stderr, which is often the real cause.
fn explanation(reply: &Reply, outcome: &Outcome, redactor: &Redactor) -> Option<String> {
    let message = Some(redactor.head(&reply.message)).filter(|message| !message.is_empty())?;
    let has_reply = reply::find("", &outcome.stderr, true).is_some();
    Some(match redactor.tail(&outcome.stderr) {
        stderr if stderr.is_empty() || has_reply || stderr == message => message,
        stderr => format!("{message} (stderr: {stderr})"),
    })
}

fn output_tail(outcome: &Outcome, redactor: &Redactor) -> String {
    let mut tails = vec![redactor.tail(&outcome.stderr), redactor.tail(&outcome.stdout)];
    tails.retain(|tail| !tail.is_empty());
    tails.dedup();
    if tails.is_empty() { "(none)".to_owned() } else { tails.join(" | ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(code: i32, stdout: &str, stderr: &str) -> String {
        let outcome =
            Outcome { stdout: stdout.into(), stderr: stderr.into(), ..Outcome::silent(End::Exited(code)) };
        match interpret(&outcome, Duration::ZERO, &Redactor::default()) {
            Ok(answer) => if answer.is_some() { "success" } else { "fallback" }.to_owned(),
            Err(fault) => fault.to_string(),
        }
    }

    #[test]
    fn exit_codes_and_replies_combine_as_in_the_kubelet() {
        assert_eq!(verdict(0, r#"{"status":"Success"}"#, "warning: old"), "success");
        assert_eq!(verdict(1, "", r#"{"status":"Not supported"}"#), "fallback");
        assert_eq!(
            verdict(0, r#"{"status":"Failure","message":"no"}"#, "mount: denied\n"),
            "failed: no (stderr: mount: denied)"
        );
        assert!(
            verdict(3, r#"{"status":"Success"}"#, "")
                .starts_with("replied Success but ended with exit code 3")
        );
        assert!(verdict(0, r#"{"status":"success"}"#, "").contains("spelled so"));
        assert!(verdict(2, "usage: x\n", "").ends_with("Its output: usage: x"));
    }
}
