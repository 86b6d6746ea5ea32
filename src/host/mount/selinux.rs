//! Chooses SELinux labels for read-only volumes. The kubelet asks the runtime to relabel only
//! writable volumes, and a container may not read a file that has no container label.

use std::path::Path;

/// The type that container runtimes give to a pod's files.
const CONTAINER_FILE: &str = "system_u:object_r:container_file_t";
/// Every container may read this level.
const SHARED_LEVEL: &str = "s0";

/// The mount option that labels a whole filesystem. `None` on a node without SELinux.
pub fn mount_option(level: Option<&str>) -> Option<String> {
    Path::new("/sys/fs/selinux/enforce")
        .exists()
        .then(|| option_for(level))
}

/// Builds the mount option. The level comes from the pod's author, so a level that could inject
/// more options is ignored.
fn option_for(level: Option<&str>) -> String {
    let is_plain = |level: &&str| {
        level.starts_with('s')
            && level
                .bytes()
                .all(|byte| b"sc0123456789:,.-".contains(&byte))
    };
    format!(
        "context=\"{CONTAINER_FILE}:{}\"",
        level.filter(is_plain).unwrap_or(SHARED_LEVEL)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_option_uses_the_pods_level_only_if_it_is_valid() {
        assert_eq!(
            option_for(Some("s0:c26,c5")),
            r#"context="system_u:object_r:container_file_t:s0:c26,c5""#
        );
        for level in [None, Some(""), Some(r#"s0",size=1T,x=""#)] {
            assert_eq!(
                option_for(level),
                r#"context="system_u:object_r:container_file_t:s0""#
            );
        }
    }
}
