//! Lets the two nodes of a copy find each other. Each writes only the status of its own task, and reads the other's.
//!
//! 1. The receiver announces its key, and a number for this try.
//! 2. When its turn has come, the sender announces its key and the same number.
//! 3. When its own turn has come, the receiver listens, and adds its port.

use flexor_api::{FlexTask, FlexTaskStatus, TaskPhase};
use flexor_copy::tls::Key;
use kube::Api;
use tokio::sync::watch;

use super::CopyFailure;
use crate::{
    cluster::informer::{self, Change},
    support::Task,
    volumes::{context::Context, flex::tasks::TaskControl},
};

#[derive(Clone, Default, PartialEq)]
pub struct Announcement {
    pub key: Vec<u8>,
    pub number: u64,
    pub port: Option<u16>,
}

impl Announcement {
    fn of(status: &FlexTaskStatus) -> Option<Self> {
        let output = |name| status.outputs.get(name);
        Some(Self {
            key: hex::decode(output("key")?).ok()?,
            number: output("try")?.parse().ok()?,
            port: output("port").and_then(|port| port.parse().ok()),
        })
    }
}

pub struct OtherSide {
    /// It lasts for all tries, or each side's new key would make the other begin again.
    pub own_key: Key,
    public_key: String,
    pub status: watch::Receiver<FlexTaskStatus>,
    _watch: Task,
}

impl OtherSide {
    pub fn watch(cx: &Context, task: &str) -> Result<Self, CopyFailure> {
        let made = Key::generate().and_then(|key| Ok((hex::encode(key.public()?), key)));
        let (public_key, own_key) = made.map_err(|error| CopyFailure::Failed(error.to_string()))?;
        let (sender, status) = watch::channel(FlexTaskStatus::default());
        let api = Api::<FlexTask>::all(cx.catalogue.client.clone());
        let _watch = Task::spawn(informer::run(api, informer::named(task), move |change| {
            let found = match change {
                Change::Listed(mut all) => all.pop(),
                Change::Applied(task) => Some(task),
                Change::Deleted(_) => None,
                Change::Failed(_) | Change::Resumed => return,
            };
            sender.send_replace(
                found
                    .filter(FlexTask::is_issued)
                    .and_then(|own| own.status)
                    .unwrap_or_default(),
            );
        }));
        Ok(Self {
            own_key,
            public_key,
            status,
            _watch,
        })
    }

    pub fn announce(&self, control: &TaskControl, number: u64, port: Option<u16>) {
        let outputs = [
            Some(("key", self.public_key.clone())),
            Some(("try", number.to_string())),
            port.map(|own| ("port", own.to_string())),
        ];
        control.announce(
            outputs
                .into_iter()
                .flatten()
                .map(|(name, value)| (name.to_owned(), value))
                .collect(),
        );
    }

    /// Waits until `pick` takes what the other side announces.
    pub async fn until<T>(&self, pick: impl Fn(Option<Announcement>) -> Option<T>) -> T {
        let mut status = self.status.clone();
        loop {
            if let Some(found) = pick(Announcement::of(&status.borrow_and_update())) {
                return found;
            }
            if status.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    pub async fn success(&self) {
        let _ = (self
            .status
            .clone()
            .wait_for(|own| own.phase == TaskPhase::Succeeded))
        .await;
    }
}
