//! Combines a FlexVolume driver's exit code and its reply into a success or an error, as the
//! kubelet does.

use std::time::Duration;

use super::reply::{self, Reply, Status};
use crate::{
    host::exec::supervisor::{End, KEPT_BYTES, Outcome},
    protocol::{
        call::{Answer, Fault},
        execute::describe_end,
    },
    support::redact::Redactor,
};

pub fn interpret(
    outcome: &Outcome,
    timeout: Duration,
    redactor: &Redactor,
) -> Result<Option<Answer>, Fault> {
    let output = output_tail(outcome, redactor);
    let end = describe_end(outcome, timeout, &output)?;
    let exited_cleanly = outcome.end == End::Exited(0);
    let Some(reply) = reply::find(&outcome.stdout, &outcome.stderr, exited_cleanly) else {
        let is_cut = outcome.stdout.len().max(outcome.stderr.len()) > 2 * KEPT_BYTES;
        return Err(if is_cut {
            Fault::Flooded { end }
        } else {
            Fault::NoReply { end, output }
        });
    };
    let reply = reply.map_err(|error| Fault::Malformed(error.to_string()))?;
    match &reply.status {
        Status::NotSupported => Ok(None),
        Status::Success if exited_cleanly => Ok(Some(Answer {
            device: reply.device,
            attached: reply.attached,
            capabilities: reply.capabilities,
            has_null_capabilities: reply.has_null_capabilities,
            output,
            ..Answer::default()
        })),
        Status::Success => Err(Fault::Contradiction { end, output }),
        Status::Failure(status) => {
            let message = explanation(&reply, outcome, redactor).unwrap_or(output);
            Err(match status.to_lowercase().as_str() {
                "success" | "not supported" => Fault::UnknownStatus {
                    status: status.clone(),
                    message,
                },
                _ => Fault::Refused(message),
            })
        }
    }
}

/// Returns the reply's message together with stderr. A helper such as `mount` often prints the real
/// cause there.
fn explanation(reply: &Reply, outcome: &Outcome, redactor: &Redactor) -> Option<String> {
    let message = Some(redactor.head(&reply.message)).filter(|message| !message.is_empty())?;
    let has_reply = reply::find("", &outcome.stderr, true).is_some();
    Some(match redactor.tail(&outcome.stderr) {
        stderr if stderr.is_empty() || has_reply || stderr == message => message,
        stderr => format!("{message} (stderr: {stderr})"),
    })
}

fn output_tail(outcome: &Outcome, redactor: &Redactor) -> String {
    let mut tails = vec![
        redactor.tail(&outcome.stderr),
        redactor.tail(&outcome.stdout),
    ];
    tails.retain(|tail| !tail.is_empty());
    tails.dedup();
    if tails.is_empty() {
        "(none)".to_owned()
    } else {
        tails.join(" | ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result_of(code: i32, stdout: &str, stderr: &str) -> String {
        let outcome = Outcome {
            stdout: stdout.into(),
            stderr: stderr.into(),
            ..Outcome::silent(End::Exited(code))
        };
        match interpret(&outcome, Duration::ZERO, &Redactor::default()) {
            Ok(answer) => if answer.is_some() {
                "success"
            } else {
                "fallback"
            }
            .to_owned(),
            Err(fault) => fault.to_string(),
        }
    }

    #[test]
    fn exit_codes_and_replies_combine_as_in_the_kubelet() {
        assert_eq!(
            result_of(0, r#"{"status":"Success"}"#, "warning: old"),
            "success"
        );
        assert_eq!(
            result_of(1, "", r#"{"status":"Not supported"}"#),
            "fallback"
        );
        assert_eq!(
            result_of(
                0,
                r#"{"status":"Failure","message":"no"}"#,
                "mount: denied\n"
            ),
            "failed: no (stderr: mount: denied)"
        );
        assert!(
            result_of(3, r#"{"status":"Success"}"#, "")
                .starts_with("replied Success but ended with exit code 3")
        );
        assert!(result_of(0, r#"{"status":"success"}"#, "").contains("spelled so"));
        assert!(result_of(2, "usage: x\n", "").ends_with("Its output: usage: x"));
    }
}
