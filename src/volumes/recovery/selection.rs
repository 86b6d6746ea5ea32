//! Finds the volume that `flexor release` names.

use serde::{Deserialize, Serialize};

use crate::{
    cluster::pod::PodId,
    volumes::table::entry::{Entry, State},
};

/// Names one entry of `flexor volumes`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Selection {
    pub volume: String,
    /// `NAMESPACE/NAME`, a name alone, or a UID.
    pub pod: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum SelectionError {
    #[error("this node has no such volume: see flexor volumes")]
    Unknown,
    #[error(
        "the volume is {0:?}. Only a volume that is Unmounting and has an error can be released"
    )]
    NotStuck(State),
    #[error("several stuck volumes have that name: add --pod with one of {0}")]
    Ambiguous(String),
    #[error("the volume is unmounted already, and waits for what its last error names")]
    NotMounted,
}

impl Selection {
    pub fn pick(&self, entries: Vec<Entry>) -> Result<Entry, SelectionError> {
        let names = |pod: &PodId| {
            [
                format!("{}/{}", pod.namespace, pod.name),
                pod.name.clone(),
                pod.uid.clone(),
            ]
        };
        let is_selected = |entry: &Entry| {
            entry.volume == self.volume
                && self
                    .pod
                    .as_ref()
                    .is_none_or(|pod| names(&entry.pod_id()).contains(pod))
        };
        let is_stuck =
            |entry: &Entry| entry.state == State::Unmounting && entry.last_error.is_some();
        let (mut stuck, others): (Vec<_>, Vec<_>) =
            entries.into_iter().filter(is_selected).partition(is_stuck);
        // A PersistentVolume's device has no pod to select it by. It can be removed only after its
        // pods' volumes, so those are sorted first.
        stuck.sort_by_key(|entry| entry.pod_uid.is_empty());
        let pods: Vec<&str> = stuck
            .iter()
            .map(|entry| &*entry.pod_uid)
            .filter(|uid| !uid.is_empty())
            .collect();
        if pods.iter().any(|uid| *uid != pods[0]) {
            return Err(SelectionError::Ambiguous(pods.join(", ")));
        }
        let missing = || {
            others.first().map_or(SelectionError::Unknown, |other| {
                SelectionError::NotStuck(other.state)
            })
        };
        stuck.into_iter().next().ok_or_else(missing)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::volumes::table::entry::{Aged, Type};

    fn entry(pod: &str, state: State) -> Entry {
        let uid = if pod.is_empty() {
            String::new()
        } else {
            format!("uid-{pod}")
        };
        let pod = PodId {
            namespace: "shop".into(),
            name: pod.into(),
            uid,
        };
        let last_error = Some(Aged {
            text: "busy".into(),
            age_seconds: 1,
        });
        let mut entry = Entry::new(pod, "data", Type::Flex, Path::new("/target"));
        (entry.state, entry.last_error) = (state, last_error);
        entry
    }

    #[test]
    fn only_one_stuck_volume_is_ever_picked() {
        let pick = |volume: &str, pod: Option<&str>, entries: &[Entry]| {
            let selection = Selection {
                volume: volume.into(),
                pod: pod.map(Into::into),
            };
            selection
                .pick(entries.to_vec())
                .map_or_else(|error| error.to_string(), |entry| entry.report.pod_uid)
        };
        let [device, a, b] = ["", "a", "b"].map(|pod| entry(pod, State::Unmounting));
        let all = [device, a, entry("running", State::Ready), b];
        assert_eq!(pick("data", None, &all[..3]), "uid-a");
        assert!(pick("data", None, &all).ends_with("one of uid-a, uid-b"));
        for name in ["shop/b", "b", "uid-b"] {
            assert_eq!(pick("data", Some(name), &all), "uid-b");
        }
        assert!(pick("data", Some("running"), &all).contains("is Ready"));
        assert!(pick("other", None, &all).contains("no such volume"));
        let mut quiet = all[1].clone();
        quiet.last_error = None;
        assert!(pick("data", None, &[quiet]).contains("has an error"));
    }
}
