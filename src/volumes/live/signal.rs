//! Sends a signal to a pod's containers when their files have changed.

use std::time::Duration;

use flexor_api::Problem;
use serde::{Deserialize, Serialize};

use super::attributes::NamedSignal;
use crate::{
    cluster::{events::Events, pod::Pod},
    host::{container, process},
};

/// How long to wait for a container to appear in the pod's status.
const CONTAINER_STATUS_TIMEOUT: Duration = Duration::from_secs(60);

/// A signal that still has to be sent. It is saved on the volume before the files change, so that a
/// crash cannot lose it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Pending {
    pub containers: Vec<String>,
    /// When the files changed, as time since boot. A process that started later has already read
    /// the new files.
    pub changed: Option<Duration>,
}

impl Pending {
    /// Signals the containers that are running, and keeps the others pending. This reads all of
    /// `/proc`.
    pub fn deliver(
        &mut self,
        (name, signal): NamedSignal,
        pod: &Pod,
        volume: &str,
        events: &Events,
    ) {
        let id = pod.id();
        let changed = *self.changed.get_or_insert_with(process::since_boot);
        self.containers.retain(|container| {
            let runtime_id = pod.status_of(container).and_then(|status| status.container_id.split_once("://"));
            let found = runtime_id.map_or(Ok(None), |(_, runtime_id)| container::main_process(&id.uid, runtime_id));
            let sent = match found {
                Ok(None) => return process::since_boot() < changed + CONTAINER_STATUS_TIMEOUT,
                Ok(Some(main)) if main.process.started > changed => return false,
                Ok(Some(main)) => {
                    let is_handled = main.handles(signal);
                    // The kernel protects only PID 1 of a namespace from a signal that it does not
                    // handle. Any other process would be killed.
                    if is_handled || main.is_init() { main.signal(signal).map(|()| is_handled) } else { Ok(false) }
                }
                Err(error) => Err(error),
            };
            let what = format!("{name} to the container {container:?}, since the volume {volume:?} changed");
            match sent {
                Ok(true) => events.normal(id.reference(), Problem::new("Signalled", format!("Sent {what}"))),
                Ok(false) => {
                    let message = format!(
                        "Cannot deliver {what}: its main process has no handler for that signal. If a shell \
                         starts the program, use exec; else choose a signal that it handles"
                    );
                    events.warning(id.reference(), Problem::new("SignalNotHandled", message));
                }
                Err(error) => events.warning(id.reference(), Problem::new("SignalFailed", format!("Cannot send {what}: {error}"))),
            }
            false
        });
    }
}
