//! This process's memory, and the machine's.

/// The machine's memory, in bytes.
pub fn total() -> u64 {
    let info = rustix::system::sysinfo();
    (info.totalram as u64).saturating_mul(info.mem_unit.into())
}

/// By default glibc keeps eight heaps for each core, and stops giving large blocks back once it has freed one.
/// After a burst of mounts, or one large Secret, the agent would stay large.
#[allow(unsafe_code)]
pub fn keep_the_heap_small() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_ARENA_MAX, 2), (libc::M_MMAP_THRESHOLD, 128 << 10)] {
        // SAFETY: it takes no pointer, and no other thread has started yet.
        unsafe { libc::mallopt(setting, value) };
    }
}
