//! What is wrong, or last went wrong, with each volume. Only in memory: a fault that lasts is found again.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use super::{events::Events, pod::PodId};
use crate::{
    api::Problem,
    support::{abbreviate, lock},
};

const MESSAGE_LIMIT: usize = 1024;
/// The API server keeps an event for an hour, and `kubectl describe` has to explain a fault for as long as it lasts.
const REMINDER_PERIOD: Duration = Duration::from_secs(30 * 60);

#[derive(Clone)]
pub struct Troubles {
    by_target: Arc<Mutex<BTreeMap<PathBuf, Trouble>>>,
    events: Events,
}

#[derive(Clone, Default)]
pub struct Trouble {
    /// It is mounted, but stale, broken or stuck.
    pub is_ailing: bool,
    pub last_error: Option<(String, Instant)>,
    told: Option<(PodId, Problem, Instant)>,
}

impl Troubles {
    pub fn new(events: Events) -> Self {
        Self { by_target: Arc::default(), events }
    }

    pub fn note(&self, target: &Path, error: &str) {
        let last_error = Some((abbreviate(error, MESSAGE_LIMIT), Instant::now()));
        lock(&self.by_target).entry(target.to_owned()).or_default().last_error = last_error;
    }

    /// Notes the problem, and tells the pod: now, and again while the volume ails.
    pub fn report(&self, target: &Path, pod: &PodId, problem: Problem) {
        self.note(target, &problem.message);
        let told = Some((pod.clone(), problem.clone(), Instant::now()));
        lock(&self.by_target).entry(target.to_owned()).or_default().told = told;
        self.events.warning(pod.reference(), problem);
    }

    pub fn remind(&self) {
        for (pod, problem) in self.take_due(Instant::now()) {
            self.events.warning(pod.reference(), problem);
        }
    }

    fn take_due(&self, now: Instant) -> Vec<(PodId, Problem)> {
        let mut troubles = lock(&self.by_target);
        let lasting = troubles.values_mut().filter(|trouble| trouble.is_ailing).flat_map(|own| &mut own.told);
        lasting
            .filter(|(.., at)| *at + REMINDER_PERIOD <= now)
            .map(|(pod, problem, at)| {
                *at = now;
                (pod.clone(), problem.clone())
            })
            .collect()
    }

    pub fn set_ailing(&self, target: &Path, is_ailing: bool) {
        let mut troubles = lock(&self.by_target);
        if is_ailing {
            troubles.entry(target.to_owned()).or_default().is_ailing = true;
        } else if let Some(trouble) = troubles.get_mut(target) {
            (trouble.is_ailing, trouble.told) = (false, None);
        }
    }

    pub fn of(&self, target: &Path) -> Trouble {
        lock(&self.by_target).get(target).cloned().unwrap_or_default()
    }

    pub fn targets(&self) -> Vec<PathBuf> {
        lock(&self.by_target).keys().cloned().collect()
    }

    pub fn forget(&self, target: &Path) {
        lock(&self.by_target).remove(target);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_reminded_of_a_fault_for_as_long_as_it_lasts() {
        let (troubles, target) = (Troubles::new(Events::default()), Path::new("/target"));
        troubles.set_ailing(target, true);
        troubles.report(target, &PodId::default(), Problem::new("SourceMissing", "gone"));
        let began = Instant::now();
        let due = |minutes: u64| troubles.take_due(began + Duration::from_secs(60 * minutes)).len();
        assert_eq!([29, 30, 31, 60].map(due), [0, 1, 0, 1]);
        troubles.set_ailing(target, false);
        troubles.set_ailing(target, true);
        assert_eq!(due(120), 0);
    }
}
