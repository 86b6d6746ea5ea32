//! The agent's end of a supervisor.

use std::{io, process::Stdio};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdout, Command},
    sync::Semaphore,
};

use super::{Outcome, Request};

/// A supervisor uses the agent's memory until it has left the agent's cgroup, so only a few start at once.
static STARTING: Semaphore = Semaphore::const_new(4);

/// The process ends if this is dropped before it has a request.
#[derive(Debug)]
pub struct Supervisor {
    child: Child,
    stdout: BufReader<ChildStdout>,
    /// It is empty if all is well, and otherwise the answer.
    first_line: String,
}

impl Supervisor {
    pub async fn start(mut command: Command) -> io::Result<Self> {
        let _permit = STARTING.acquire().await;
        let mut child = (command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped()))
        .spawn()?;
        let (mut stdout, mut first_line) = (
            BufReader::new(child.stdout.take().ok_or_else(no_pipes)?),
            String::new(),
        );
        stdout.read_line(&mut first_line).await?;
        Ok(Self {
            child,
            stdout,
            first_line,
        })
    }

    pub fn is_waiting(&mut self) -> bool {
        self.first_line == "\n" && matches!(self.child.try_wait(), Ok(None))
    }

    /// The request travels on stdin, so that no secret reaches the supervisor's argv or systemd.
    pub async fn run(self, request: &Request) -> io::Result<Outcome> {
        let Self {
            mut child,
            mut stdout,
            first_line: mut answer,
        } = self;
        let (mut stdin, mut stderr) = child
            .stdin
            .take()
            .zip(child.stderr.take())
            .ok_or_else(no_pipes)?;
        // Reap the supervisor when it exits, which may be long after its answer.
        tokio::spawn(async move { child.wait().await });
        // Ignore a write error. If the supervisor has died, its stderr explains more than a broken pipe.
        let _ = stdin.write_all(&serde_json::to_vec(request)?).await;
        drop(stdin);
        if answer == "\n" {
            answer.clear();
            stdout.read_line(&mut answer).await?;
        }
        if answer.is_empty() {
            stderr.read_to_string(&mut answer).await?;
            return Err(io::Error::other(format!(
                "its supervisor ended without an answer: {}",
                answer.trim()
            )));
        }
        // Drop the parse error. It would quote the call's output, which is not redacted yet.
        serde_json::from_str(&answer)
            .map_err(|_| io::Error::other("its supervisor's answer was cut short"))
    }
}

fn no_pipes() -> io::Error {
    io::Error::other("the supervisor has no pipes")
}
