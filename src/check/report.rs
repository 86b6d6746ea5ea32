//! Collects the calls and findings of `flexor check`, and prints them as text or JSON.

use std::{collections::BTreeMap, io::Write, time::Duration};

use flexor_api::{Capabilities, DriverName};
use serde::Serialize;
use serde_json::Value;

use crate::{
    host::exec::supervisor::{End, Outcome},
    protocol::flex::reply,
    support::redact::Redactor,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    driver: String,
    passed: bool,
    pub capabilities: Option<Capabilities>,
    calls: Vec<Call>,
    findings: Vec<Finding>,
    #[serde(skip)]
    redactor: Redactor,
    #[serde(skip)]
    is_text: bool,
    #[serde(skip)]
    is_run_by_kubelet: bool,
    /// The driver speaks the FlexVolume protocol.
    #[serde(skip)]
    pub has_replies: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Call {
    call: String,
    arguments: Vec<String>,
    exit_code: Option<i32>,
    /// The reply's status, if there was a reply.
    status: Option<String>,
    stdout: String,
    stderr: String,
    milliseconds: u128,
}

#[derive(Serialize, PartialEq)]
struct Finding {
    kind: Kind,
    message: String,
}

#[derive(Clone, Copy, Serialize, PartialEq)]
#[serde(rename_all = "camelCase")]
enum Kind {
    /// The driver fails under Flexor as well as under the kubelet.
    Fault,
    /// The driver works under Flexor, but not under the kubelet.
    Kubelet,
    Note,
}

/// Redacts the secrets in an argument by their keys, which are known because Flexor wrote the
/// argument. Searching for the values would also hide any path or option that happens to contain
/// the same text.
fn without_secrets(argument: &str) -> String {
    let Ok(mut options) = serde_json::from_str::<BTreeMap<String, String>>(argument) else {
        return argument.to_owned();
    };
    let secrets = options
        .iter_mut()
        .filter(|(key, _)| key.starts_with("kubernetes.io/secret/"));
    secrets.for_each(|(_, value)| *value = "[redacted]".to_owned());
    crate::protocol::flex::arguments::encode(&options)
}

impl Report {
    pub fn new(
        driver: &DriverName,
        redactor: Redactor,
        is_text: bool,
        is_run_by_kubelet: bool,
    ) -> Self {
        Self {
            driver: driver.to_string(),
            passed: true,
            capabilities: None,
            calls: vec![],
            findings: vec![],
            redactor,
            is_text,
            is_run_by_kubelet,
            has_replies: true,
        }
    }

    pub fn passed(&self) -> bool {
        self.passed
    }

    pub fn call(&mut self, arguments: &[&str], outcome: &Outcome, took: Duration) {
        let found = reply::find(
            &outcome.stdout,
            &outcome.stderr,
            outcome.end == End::Exited(0),
        )
        .and_then(Result::ok)
        .filter(|_| self.has_replies);
        let call = Call {
            call: arguments[0].to_owned(),
            arguments: arguments[1..]
                .iter()
                .map(|argument| without_secrets(argument))
                .collect(),
            exit_code: if let End::Exited(code) = outcome.end {
                Some(code)
            } else {
                None
            },
            status: found
                .as_ref()
                .map(|reply| self.redactor.head(reply.status.as_str())),
            stdout: self.redactor.tail(&outcome.stdout),
            stderr: self.redactor.tail(&outcome.stderr),
            milliseconds: took.as_millis(),
        };
        self.print_line(format!("{} {}", call.call, call.arguments.join(" ")).trim_end());
        for (stream, text) in [("stdout", &call.stdout), ("stderr", &call.stderr)]
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
        {
            self.print_line(&format!("  {stream}   {text}"));
        }
        let end = call.exit_code.map_or_else(
            || "no exit code".to_owned(),
            |code| format!("exit code {code}"),
        );
        let status = match self.has_replies {
            true => format!("{}, ", call.status.as_deref().unwrap_or("no reply")),
            false => String::new(),
        };
        self.print_line(&format!("  {status}{end}, {} ms", call.milliseconds));
        let name = call.call.clone();
        self.calls.push(call);
        // The kubelet reads stdout and stderr from one pipe until the pipe closes, and parses all
        // of the output as one JSON value.
        if found.is_some()
            && serde_json::from_str::<Value>(&format!("{}{}", outcome.stdout, outcome.stderr))
                .is_err()
        {
            self.kubelet_fault(format!("{name} prints more than its reply, on stdout or stderr: the kubelet fails with \"invalid character\""));
        }
        if outcome.pipes_held && !matches!(outcome.end, End::TimedOut | End::NeverMounted) {
            self.kubelet_fault(format!(
                "{name} leaves a process that holds its stdout or stderr: the kubelet would wait for ever. Redirect the daemon's output"
            ));
        }
    }

    pub fn fault(&mut self, message: impl ToString) {
        self.passed = false;
        self.add_finding(Kind::Fault, message.to_string());
    }

    pub fn kubelet_fault(&mut self, message: impl ToString) {
        if self.is_run_by_kubelet {
            self.passed = false;
            self.add_finding(Kind::Kubelet, message.to_string());
        }
    }

    pub fn note(&mut self, message: impl ToString) {
        self.add_finding(Kind::Note, message.to_string());
    }

    fn add_finding(&mut self, kind: Kind, message: String) {
        let finding = Finding { kind, message };
        if !self.findings.contains(&finding) {
            let label = match kind {
                Kind::Fault => "FAULT  ",
                Kind::Kubelet => "KUBELET",
                Kind::Note => "note   ",
            };
            self.print_line(&format!("  {label}  {}", finding.message));
            self.findings.push(finding);
        }
    }

    fn print_line(&self, line: &str) {
        if self.is_text {
            // A closed pipe must not stop the clean-up.
            let _ = writeln!(std::io::stdout(), "{line}");
        }
    }

    pub fn finish(&self) -> std::io::Result<()> {
        let verdict = match self
            .findings
            .iter()
            .any(|finding| finding.kind == Kind::Fault)
        {
            _ if !self.is_text => serde_json::to_string_pretty(self)?,
            _ if self.passed => format!("\n{} passes.", self.driver),
            true => format!("\n{} fails.", self.driver),
            false => {
                format!(
                    "\n{} works through flex.flexor.dev, but would fail under the kubelet.",
                    self.driver
                )
            }
        };
        writeln!(std::io::stdout(), "{verdict}")
    }
}
