//! Finds a pod's containers and their processes. No process outside the pod can be mistaken for one of them.

pub mod bundle;
pub mod container_mounts;
pub mod freezer;
pub mod root_copy;

use std::{
    collections::{BTreeMap, HashSet},
    io,
};

use rustix::process::Signal;

use super::process::{self, Pinned, Process};

pub struct MainProcess {
    pub process: Process,
    pinned: Pinned,
}

pub struct Container {
    pub id: String,
    /// The main process comes first.
    pub processes: Vec<Process>,
}

/// Returns the pod's running containers, its sandbox included.
pub fn containers_of(pod_uid: &str) -> Vec<Container> {
    let mut members = BTreeMap::<String, Vec<Process>>::new();
    for pid in process::all_ids() {
        if let Some((_, id)) =
            container_of(&process::read(pid, "cgroup")).filter(|(pod, _)| pod == pod_uid)
        {
            members
                .entry(id.to_owned())
                .or_default()
                .extend(Process::find(pid));
        }
    }
    let sorted = |(id, mut processes): (String, Vec<Process>)| {
        // Start times are coarse, so a first child may have the same start time as its parent.
        let pids = HashSet::<i32>::from_iter(processes.iter().map(|member| member.pid));
        processes.sort_by_key(|member| (pids.contains(&member.parent), member.started, member.pid));
        Container { id, processes }
    };
    members.into_iter().map(sorted).collect()
}

/// The oldest process in the container's cgroup, or `None` when the container does not run.
pub fn main_process(pod_uid: &str, container_id: &str) -> io::Result<Option<MainProcess>> {
    let is_member =
        |pid: &i32| is_in_container(&process::read(*pid, "cgroup"), pod_uid, container_id);
    let container = containers_of(pod_uid)
        .into_iter()
        .find(|found| found.id == container_id);
    let Some(process) = container.and_then(|found| found.processes.into_iter().next()) else {
        return Ok(None);
    };
    // Check the cgroup again after pinning. From then on, either the PID belongs to this process or
    // the signal fails.
    Ok(process
        .pin()?
        .filter(|_| is_member(&process.pid))
        .map(|pinned| MainProcess { process, pinned }))
}

impl MainProcess {
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        self.pinned.signal(signal)
    }

    /// Whether the process is PID 1 in its namespace. It is not with `shareProcessNamespace` or
    /// `hostPID`.
    pub fn is_init(&self) -> bool {
        process::status_field(self.process.pid, "NSpid")
            .is_some_and(|ids| ids.split_whitespace().next_back() == Some("1"))
    }

    /// Whether the process has a handler for the signal, or waits for it as tini and dumb-init do.
    pub fn handles(&self, signal: Signal) -> bool {
        let in_mask = |field| {
            let mask = process::status_field(self.process.pid, field);
            mask.and_then(|mask| u64::from_str_radix(&mask, 16).ok())
                .is_some_and(|m| (m >> (signal.as_raw() - 1)) & 1 == 1)
        };
        in_mask("SigCgt")
            || in_mask("SigBlk")
            || process::read(self.process.pid, "wchan").contains("sigtimedwait")
    }
}

/// Returns the pod UID in a cgroup's name. The name is `pod<uid>` under cgroupfs, and
/// `<...>-pod<u_i_d>.slice` under systemd.
fn pod_of(name: &str) -> Option<String> {
    match name.split_once(".slice") {
        Some((slice, _)) => Some(slice.rsplit_once("-pod")?.1.replace('_', "-")),
        None => name
            .strip_prefix("pod")
            .filter(|uid| uid.len() >= 32)
            .map(str::to_owned),
    }
}

/// Returns the pod's UID and the container's ID from a process's list of cgroups.
fn container_of(cgroups: &str) -> Option<(String, &str)> {
    let mut paths = cgroups
        .lines()
        .filter_map(|line| line.splitn(3, ':').nth(2));
    paths.find_map(|path| {
        // Only the outermost pod counts: a container may name the cgroups beneath its own as it likes.
        let mut names = path.split('/').skip_while(|name| pod_of(name).is_none());
        let pod = names.next()?;
        // A runtime that does not use systemd itself keeps the whole `slice:prefix:id` as one name.
        let name = if pod.contains(':') {
            pod
        } else {
            names.next()?
        };
        let id = name.trim_end_matches(".scope").rsplit(['-', ':']).next()?;
        // CRI-O's monitor has a cgroup of its own that carries the container's id.
        Some((pod_of(pod)?, id)).filter(|_| !name.contains("conmon"))
    })
}

fn is_in_container(cgroups: &str, pod_uid: &str, container_id: &str) -> bool {
    container_of(cgroups).is_some_and(|(pod, id)| pod == pod_uid && id == container_id)
}

pub fn is_in_a_container(pid: i32) -> bool {
    container_of(&process::read(pid, "cgroup")).is_some()
}

/// Whether any process of the pod runs, its sandbox included.
pub fn pod_runs(pod_uid: &str) -> bool {
    let is_member = |pid| {
        process::read(pid, "cgroup")
            .split(['/', '\n'])
            .any(|name| pod_of(name).as_deref() == Some(pod_uid))
    };
    process::all_ids().any(is_member)
}

/// The UID of the pod that the process belongs to.
pub fn pod_uid_of(pid: i32) -> Option<String> {
    process::read(pid, "cgroup")
        .split(['/', '\n'])
        .find_map(pod_of)
}

/// Whether the process belongs to any pod.
pub fn is_in_a_pod(pid: i32) -> bool {
    process::read(pid, "cgroup")
        .split(['/', '\n'])
        .any(|name| pod_of(name).is_some() || name.starts_with("kubepods"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "0f7c1c1e-aaaa-bbbb-cccc-0123456789ab";
    const OTHER: &str = "11111111-aaaa-bbbb-cccc-0123456789ab";

    #[test]
    fn each_runtimes_layout_is_recognised() {
        let slice = format!("kubepods-burstable-pod{}.slice", POD.replace('-', "_"));
        for cgroups in [
            format!("5:devices:/kubepods/besteffort/pod{POD}/abc\n0::/"),
            format!("0::/kubepods.slice/kubepods-burstable.slice/{slice}/cri-containerd-abc.scope"),
            format!("0::/kubepods.slice/kubepods-burstable.slice/{slice}/crio-abc.scope/container"),
            format!("0::/system.slice/containerd.service/{slice}:cri-containerd:abc"),
        ] {
            assert!(is_in_container(&cgroups, POD, "abc"), "{cgroups}");
        }
    }

    #[test]
    fn nothing_outside_the_container_matches() {
        for cgroups in [
            format!("0::/kubepods/pod{OTHER}/abc"),
            format!("0::/kubepods/pod{POD}/abcd"),
            format!("0::/kubepods/pod{POD}/crio-conmon-abc"),
            format!("0::/kubepods/pod{OTHER}/def/pod{POD}/abc"),
            "0::/system.slice/abc".to_owned(),
        ] {
            assert!(!is_in_container(&cgroups, POD, "abc"), "{cgroups}");
        }
    }
}
