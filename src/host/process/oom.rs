//! Tells whether the kernel killed a process for lack of memory. The process only shows SIGKILL, so
//! the answer comes from the counter of its cgroup.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use super::cgroup;

pub struct OomKills {
    counter: PathBuf,
    /// The kills that were counted before the daemon started.
    earlier: u64,
}

impl OomKills {
    /// Returns `None` if this process's cgroup has no memory controller.
    pub fn of_own_cgroup() -> Option<Self> {
        let folder = cgroup::own_memory_folder()?;
        let counters = ["memory.events", "memory.oom_control"].map(|name| folder.join(name));
        counters.into_iter().find_map(Self::of_counter)
    }

    fn of_counter(counter: PathBuf) -> Option<Self> {
        let earlier = count(&counter)?;
        Some(Self { counter, earlier })
    }

    /// Whether there has been a kill that no supervisor has reported yet. Without systemd all daemons
    /// share one cgroup, so `ledger` holds the count up to which its kills have been reported.
    pub fn claim_one(&self, ledger: &Path) -> bool {
        let prefix = format!("{} ", self.counter.display());
        let is_new = |reported: u64| count(&self.counter).is_some_and(|now| now > reported);
        let claim = || -> io::Result<bool> {
            let mut file = File::options()
                .read(true)
                .append(true)
                .create(true)
                .open(ledger)?;
            file.lock()?;
            let noted = io::read_to_string(&file)?;
            let noted = noted
                .strip_prefix(&prefix)
                .and_then(|count| count.parse().ok());
            let reported = self.earlier.max(noted.unwrap_or(0));
            if !is_new(reported) {
                return Ok(false);
            }
            file.set_len(0)?;
            write!(file, "{prefix}{}", reported + 1).map(|()| true)
        };
        claim().unwrap_or_else(|_| is_new(self.earlier))
    }
}

fn count(counter: &Path) -> Option<u64> {
    let text = fs::read_to_string(counter).ok()?;
    text.lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kill_in_a_shared_cgroup_is_reported_once_and_earlier_ones_never() {
        let folder = tempfile::tempdir().unwrap();
        let (counter, ledger) = (folder.path().join("counter"), folder.path().join("ledger"));
        let set =
            |kills| fs::write(&counter, format!("oom_kill_disable 0\noom_kill {kills}\n")).unwrap();
        set(3);
        let [first, second] = [(); 2].map(|()| OomKills::of_counter(counter.clone()).unwrap());
        assert!(!first.claim_one(&ledger));
        set(4);
        assert!(first.claim_one(&ledger) && !second.claim_one(&ledger));
        set(5);
        assert!(second.claim_one(&ledger));
    }
}
