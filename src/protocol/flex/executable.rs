//! Implements [`Driver`] for a FlexVolume driver, which is one executable that receives each call
//! as arguments and prints a JSON reply.

use std::{path::Path, time::Duration};

use async_trait::async_trait;

use super::{arguments, outcome::interpret};
use crate::{
    protocol::{
        call::{Answer, Call, CallError},
        driver::{Driver, Settings},
        execute::Execution,
    },
    state::layout::folders_around,
};

const WAIT_FOR_ATTACH_TIMEOUT: Duration = Duration::from_secs(600);

pub struct FlexExecutable(pub Settings);

#[async_trait]
impl Driver for FlexExecutable {
    fn settings(&self) -> &Settings {
        &self.0
    }

    async fn call(&self, call: Call<'_>) -> Result<Option<Answer>, CallError> {
        if let Call::Attach { volume, .. } = call {
            // Kubernetes discards the name that this returns, but drivers validate their options
            // here.
            self.run(&["getvolumename", &arguments::json(volume)], None)
                .await?;
        }
        let arguments = arguments::of(call);
        if arguments.is_empty() {
            return Ok(None);
        }
        self.run(
            &arguments.iter().map(String::as_str).collect::<Vec<_>>(),
            call.mounts_on(),
        )
        .await
    }
}

impl FlexExecutable {
    async fn run(
        &self,
        arguments: &[&str],
        mounts_on: Option<&Path>,
    ) -> Result<Option<Answer>, CallError> {
        let (settings, verb) = (&self.0, arguments[0]);
        let timeout = match verb {
            "waitforattach" => settings.timeout.max(WAIT_FOR_ATTACH_TIMEOUT),
            _ => settings.timeout,
        };
        // The folder is taken from the arguments, because the kubelet's path may lead through a symlink.
        let folder = match arguments {
            [
                "mount" | "unmount" | "mountdevice" | "unmountdevice",
                folder,
                ..,
            ]
            | ["expandvolume", _, folder, ..]
            | ["expandfs", _, _, folder, ..] => Some(Path::new(folder)),
            _ => None,
        };
        let folder = folder.filter(|_| settings.program.runner.has_root());
        let execution = Execution {
            verb,
            arguments,
            timeout,
            mounts_on,
            is_command: false,
            tool_folder: None,
            variables: Default::default(),
            folders: folder.map_or(vec![], |folder| folders_around(folder, &settings.name)),
        };
        execution
            .run(settings, |outcome| {
                interpret(outcome, timeout, &settings.redactor)
            })
            .await
    }
}
