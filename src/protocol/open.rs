//! Chooses the protocol in which a driver is called.

use async_trait::async_trait;
use flexor_api::Verb;

use super::{
    call::{Answer, Call, CallError},
    commands::{ShellCommands, with_provisioning},
    driver::{Driver, Settings},
    flex::FlexExecutable,
};

pub fn open(settings: Settings) -> Box<dyn Driver> {
    let commands = &settings.program.commands;
    if commands.are_a_driver() {
        return Box::new(ShellCommands(settings));
    }
    if commands.is_empty() {
        return Box::new(FlexExecutable(settings));
    }
    let mut for_shell = settings.clone();
    for_shell.program.executable = "sh".into();
    Box::new(FlexWithCommands {
        executable: FlexExecutable(settings),
        commands: ShellCommands(for_shell),
    })
}

/// A FlexVolume driver, with commands for what its protocol lacks.
struct FlexWithCommands {
    executable: FlexExecutable,
    commands: ShellCommands,
}

#[async_trait]
impl Driver for FlexWithCommands {
    fn settings(&self) -> &Settings {
        self.executable.settings()
    }

    async fn call(&self, call: Call<'_>) -> Result<Option<Answer>, CallError> {
        match call {
            Call::Provision { .. }
            | Call::Delete { .. }
            | Call::Capacity { .. }
            | Call::Refresh { .. } => self.commands.call(call).await,
            Call::Mount {
                context, folder, ..
            } if self.settings().program.commands.has(Verb::Refresh) => {
                self.commands.give_secrets(folder, &context.secrets)?;
                self.executable.call(call).await
            }
            Call::Probe => {
                self.commands.call(call).await?;
                let commands = &self.settings().program.commands;
                Ok(self.executable.call(call).await?.map(|answer| Answer {
                    capabilities: with_provisioning(answer.capabilities, commands),
                    ..answer
                }))
            }
            Call::Attach { .. }
            | Call::IsAttached { .. }
            | Call::Detach { .. }
            | Call::WaitForAttach { .. }
            | Call::MountDevice { .. }
            | Call::UnmountDevice { .. }
            | Call::Mount { .. }
            | Call::Unmount { .. }
            | Call::ExpandVolume { .. }
            | Call::ExpandFilesystem { .. }
            | Call::Verbatim { .. } => self.executable.call(call).await,
        }
    }
}
