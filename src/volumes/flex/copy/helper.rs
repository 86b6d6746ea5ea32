//! Talks to `flexor copy` and `flexor pause`.

use std::process::Stdio;

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout},
};

use super::CopyFailure;
use crate::volumes::context::Context;

/// The process ends when this is dropped, since its stdin closes.
pub struct Helper {
    name: &'static str,
    child: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

impl Helper {
    pub async fn start(
        cx: &Context,
        name: &'static str,
        job: &impl Serialize,
    ) -> Result<Self, CopyFailure> {
        let mut command = cx.catalogue.runner.outside_agent(name);
        let started = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut child = started.map_err(|error| CopyFailure::Ended(name, error.to_string()))?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (input, output) =
            pipes.ok_or(CopyFailure::Ended(name, "it has no pipes".to_owned()))?;
        let output = BufReader::new(output).lines();
        let mut helper = Self {
            name,
            child,
            input,
            output,
        };
        helper.say(job).await;
        Ok(helper)
    }

    /// If the process has ended, the next [`Self::hear`] says why.
    pub async fn say(&mut self, message: &impl Serialize) {
        let line = format!("{}\n", serde_json::json!(message));
        let _ = self.input.write_all(line.as_bytes()).await;
    }

    pub async fn hear<T: DeserializeOwned>(&mut self) -> Result<T, CopyFailure> {
        let line = self.output.next_line().await.ok().flatten();
        if let Some(message) = line.and_then(|line| serde_json::from_str(&line).ok()) {
            return Ok(message);
        }
        let mut cause = String::new();
        let _ = self.child.start_kill();
        if let Some(errors) = &mut self.child.stderr {
            let _ = errors.read_to_string(&mut cause).await;
        }
        let end = self
            .child
            .wait()
            .await
            .map(|end| end.to_string())
            .unwrap_or_default();
        Err(CopyFailure::Ended(
            self.name,
            format!("{end}. {}", cause.trim()),
        ))
    }
}
