//! `flexor pause` freezes pods, and thaws them at its limit, whatever has become of the agent and the copier.

use std::{
    io,
    sync::mpsc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{hear, say};
use crate::host::{container::freezer::PodCgroup, exec::supervisor::leave_agent};

/// The hidden subcommand.
pub const PAUSE: &str = "pause";
const POLL_PERIOD: Duration = Duration::from_millis(1);

/// The first line that the process reads. Any further line, or none, ends the pause.
#[derive(Serialize, Deserialize)]
pub struct Pause {
    pub cgroups: Vec<PodCgroup>,
    pub limit: Duration,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum State {
    Frozen,
    /// The pods stood still until the agent ended the pause, which took this long.
    Held(Duration),
    Expired,
}

pub fn serve() -> io::Result<()> {
    leave_agent(PAUSE)?;
    let Pause { cgroups, limit } = hear().ok_or(io::ErrorKind::InvalidInput)?;
    let (sender, ended) = mpsc::channel();
    std::thread::Builder::new().spawn(move || sender.send(hear::<()>()))?;
    let (began, has_stopped) = (Instant::now(), || {
        cgroups.iter().all(PodCgroup::has_stopped)
    });
    let hold = || -> io::Result<bool> {
        // On cgroup v1, a process that was busy stops only when it is asked again.
        while !has_stopped() {
            if began.elapsed() >= limit || ended.try_recv().is_ok() {
                return Ok(false);
            }
            (cgroups.iter().try_for_each(|own| own.set_frozen(true))).map_err(io::Error::other)?;
            std::thread::sleep(POLL_PERIOD);
        }
        say(&State::Frozen);
        Ok(ended
            .recv_timeout(limit.saturating_sub(began.elapsed()))
            .is_ok()
            && has_stopped())
    };
    let has_held = hold();
    let thawed = Vec::from_iter(cgroups.iter().map(|own| own.set_frozen(false)));
    thawed
        .into_iter()
        .collect::<Result<(), _>>()
        .map_err(io::Error::other)?;
    say(&if has_held? {
        State::Held(began.elapsed())
    } else {
        State::Expired
    });
    Ok(())
}
