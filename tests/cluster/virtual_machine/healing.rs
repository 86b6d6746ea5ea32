//! Tests healing on Debian's kernel, with cgroup v2.

use super::*;

#[test]
fn every_kind_of_mount_is_healed() {
    crate::healing::assert_every_kind_of_mount_is_healed(&Case::exclusive("heal"), VM);
}
