//! Moves a process out of the agent's cgroups, so that a driver's daemons are not killed with the
//! agent's pod.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::host::{
    During, HostError, files,
    mount::mountinfo::{self, Mount},
};

const DRIVERS_CGROUP: &str = "flexor-drivers";

/// This process's line for each hierarchy, as in `/proc/self/cgroup`.
pub fn own() -> Result<String, HostError> {
    fs::read_to_string("/proc/self/cgroup").during("read", "/proc/self/cgroup")
}

pub fn is_v2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

/// The folder of the cgroup that accounts for this process's memory.
pub fn own_memory_folder() -> Option<PathBuf> {
    let own = own().ok()?;
    let path_in = |hierarchy: &str| {
        own.lines()
            .find_map(|line| Some(line.split_once(hierarchy)?.1))
    };
    let folder = match is_v2() {
        true => format!("/sys/fs/cgroup{}", path_in("::")?),
        false => format!("/sys/fs/cgroup/memory{}", path_in(":memory:")?),
    };
    Some(folder.into())
}

/// Moves this process, which must have one thread, out of each cgroup that it still shares with the
/// agent.
///
/// A systemd scope is not enough on cgroup v1: systemd leaves hierarchies such as the freezer
/// alone, and the kubelet kills what it finds in a deleted pod's cgroup in any of them.
pub fn leave(agent: &str) -> Result<(), HostError> {
    let own = own()?;
    let shared = own
        .lines()
        .filter(|line| !line.ends_with(":/") && agent.lines().any(|theirs| theirs == *line));
    let mut shared: Vec<&str> = shared.filter_map(|line| line.split(':').nth(1)).collect();
    // The hierarchies are mounted at boot, so the pods' many mounts need not be read. If the host has
    // not mounted a hierarchy, nothing on the host manages it, and it is skipped.
    let mut mounts = mountinfo::stream_under(Path::new("/sys/fs/cgroup"))?;
    while !shared.is_empty()
        && let Some(mount) = mounts.next().transpose()?
    {
        for controllers in shared.extract_if(.., |controllers| serves(&mount, controllers)) {
            join_drivers_cgroup(&mount.point, controllers)?;
        }
    }
    Ok(())
}

fn join_drivers_cgroup(hierarchy: &Path, controllers: &str) -> Result<(), HostError> {
    let cgroup = hierarchy.join(DRIVERS_CGROUP);
    files::create_folders(&cgroup, 0o755)?;
    if controllers
        .split(',')
        .any(|controller| controller == "cpuset")
    {
        // A new v1 cpuset has no processors, and no process can join it until it has some.
        for setting in ["cpuset.cpus", "cpuset.mems"] {
            let all = fs::read(hierarchy.join(setting)).during("read", hierarchy.join(setting))?;
            fs::write(cgroup.join(setting), all).during("write", cgroup.join(setting))?;
        }
    }
    // To move a whole process, the kernel blocks every fork on the node for milliseconds.
    // Cgroup v1 can move a single thread instead.
    let members = if controllers.is_empty() {
        "cgroup.procs"
    } else {
        "tasks"
    };
    fs::write(cgroup.join(members), "0").during("join the cgroup", &cgroup)
}

fn serves(mount: &Mount, controllers: &str) -> bool {
    match controllers {
        "" => mount.fs_type == "cgroup2",
        _ => {
            mount.fs_type == "cgroup"
                && controllers
                    .split(',')
                    .all(|c| mount.fs_options.split(',').any(|o| o == c))
        }
    }
}
