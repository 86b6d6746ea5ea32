//! Keeps this process's memory use low, and reports the machine's total memory.

/// The machine's memory, in bytes.
pub fn total() -> u64 {
    let info = rustix::system::sysinfo();
    (info.totalram as u64).saturating_mul(info.mem_unit.into())
}

/// Tunes glibc's allocator. By default it keeps eight heaps for each core, and stops returning
/// large blocks to the kernel once it has freed one. The agent would then stay large after a burst
/// of mounts, or after one large Secret.
#[allow(unsafe_code)]
pub fn limit_heap_growth() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_ARENA_MAX, 2), (libc::M_MMAP_THRESHOLD, 128 << 10)] {
        // SAFETY: `mallopt` takes no pointer, and no other thread has started yet.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Returns the heap's free pages to the kernel, which glibc does by itself only at the heap's end.
#[allow(unsafe_code)]
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes no pointer, and locks each heap as it goes.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Most of what a program has touched at its start, it never needs again.
pub async fn shrink_after_start() {
    tokio::time::sleep(std::time::Duration::from_secs(20)).await;
    trim_heap();
    release_code_pages();
}

/// Releases the pages of code and constants. Those that are needed again come back from the page cache.
#[allow(unsafe_code)]
pub fn release_code_pages() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    for (start, end) in maps.lines().filter_map(unwritten_range) {
        // SAFETY: these are pages of a file that were never written, so the kernel maps them again
        // on demand.
        unsafe { libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_DONTNEED) };
    }
}

/// Returns the addresses of a line of `/proc/self/maps`, if it maps a program's code or constants.
fn unwritten_range(mapping: &str) -> Option<(usize, usize)> {
    let (range, rest) = mapping.split_once(' ')?;
    // The constants begin the file. Later read-only parts hold addresses that were written at startup.
    let is_unwritten = rest.starts_with("r-xp") || rest.starts_with("r--p 00000000 ");
    let (start, end) = range
        .split_once('-')
        .filter(|_| is_unwritten && rest.contains('/'))?;
    Some((
        usize::from_str_radix(start, 16).ok()?,
        usize::from_str_radix(end, 16).ok()?,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_that_the_file_can_give_again_are_released() {
        for (rest, is_released) in [
            ("r--p 00000000 00:73 21 /flexor", true),
            ("r-xp 00321000 00:73 21 /flexor", true),
            ("r--p 00ec9000 00:73 21 /flexor", false),
            ("rw-p 00f31000 00:73 21 /flexor", false),
            ("r--p 00000000 00:00 0 [vvar]", false),
            ("r-xp 00000000 00:00 0 [vdso]", false),
        ] {
            let range = unwritten_range(&format!("1000-2000 {rest}"));
            assert_eq!(range, is_released.then_some((0x1000, 0x2000)), "{rest}");
        }
    }
}
