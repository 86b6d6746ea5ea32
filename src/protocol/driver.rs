//! Defines the interface through which the rest of Flexor uses a driver.

use std::{path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use flexor_api::{Capabilities, DriverName};

use super::{
    call::{Answer, Call, CallError},
    redact::Redactor,
};
use crate::host::{disk::Disks, runner::Runner, supervisor::Outcome};

/// A driver, set up for the calls about one volume. Each protocol has one implementation.
#[async_trait]
pub trait Driver: Send + Sync {
    fn settings(&self) -> &Settings;

    /// Makes one call. `None` means that the driver does not support it, and that Flexor may do the
    /// work itself.
    async fn call(&self, call: Call<'_>) -> Result<Option<Answer>, CallError>;

    /// The disk tools, which run in the same way as the driver and under the same lock.
    fn disks(&self) -> Disks<'_> {
        let Settings { runner, lock, .. } = self.settings();
        Disks { runner, lock }
    }
}

/// A callback that receives each call's arguments, outcome and duration when the call ends.
pub type Observer = Arc<dyn Fn(&[&str], &Outcome, Duration) + Send + Sync>;

#[derive(Clone)]
pub struct Settings {
    pub name: DriverName,
    pub executable: PathBuf,
    pub runner: Arc<Runner>,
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
    /// Returns the settings for calls that involve no tenant and no secret.
    pub fn new(
        name: DriverName,
        executable: PathBuf,
        runner: Arc<Runner>,
        timeout: Duration,
        lock: PathBuf,
    ) -> Self {
        Self {
            name,
            executable,
            runner,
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
