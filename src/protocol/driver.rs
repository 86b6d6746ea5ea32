//! Defines the interface through which the rest of Flexor uses a driver.

use std::{path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use flexor_api::{Capabilities, Commands, DriverName, Verb};

use super::call::{Answer, Call, CallError};
use crate::{
    host::{
        disk::Disks,
        exec::{runner::Runner, supervisor::Outcome},
    },
    state::{layout::Layout, volume::CommandInputs},
    support::redact::Redactor,
};

/// A driver, set up for the calls about one volume. Each protocol has one implementation.
#[async_trait]
pub trait Driver: Send + Sync {
    fn settings(&self) -> &Settings;

    /// Makes one call. `None` means that the driver does not support it, and that Flexor may do the
    /// work itself.
    async fn call(&self, call: Call<'_>) -> Result<Option<Answer>, CallError>;

    /// The disk tools, which run in the same way as the driver and under the same lock.
    fn disks(&self) -> Disks<'_> {
        let Settings { program, lock, .. } = self.settings();
        Disks {
            runner: &program.runner,
            lock,
        }
    }
}

/// A callback that receives each call's arguments, outcome and duration when the call ends.
pub type Observer = Arc<dyn Fn(&[&str], &Outcome, Duration) + Send + Sync>;

/// What a revision runs, and where.
#[derive(Clone)]
pub struct Program {
    /// The FlexVolume driver, or the shell.
    pub executable: PathBuf,
    pub commands: Commands,
    pub runner: Arc<Runner>,
}

#[derive(Clone)]
pub struct Settings {
    pub name: DriverName,
    pub program: Program,
    pub layout: Layout,
    pub node: String,
    pub inputs: Option<CommandInputs>,
    pub capabilities: Capabilities,
    pub timeout: Duration,
    pub verify_mount: bool,
    /// The file that keeps a volume's calls from overlapping, even across a restart of the agent.
    pub lock: PathBuf,
    pub redactor: Redactor,
    /// The volume's namespace, or empty. Each namespace has its own limit of calls.
    pub namespace: String,
    pub observer: Option<Observer>,
}

impl Settings {
    /// Whether the driver's own mount is told a PersistentVolume's `mountOptions`.
    pub fn takes_mount_options(&self) -> bool {
        self.program.commands.has(Verb::Mount)
    }

    /// Returns the settings for calls that involve no tenant and no secret.
    pub fn new(
        name: DriverName,
        program: Program,
        layout: &Layout,
        node: &str,
        timeout: Duration,
        lock: PathBuf,
    ) -> Self {
        Self {
            name,
            program,
            layout: layout.clone(),
            node: node.to_owned(),
            inputs: None,
            timeout,
            lock,
            capabilities: Capabilities::default(),
            verify_mount: true,
            redactor: Redactor::default(),
            namespace: String::new(),
            observer: None,
        }
    }
}
