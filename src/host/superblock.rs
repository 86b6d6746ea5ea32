//! Reads a filesystem's size from its superblock, to tell whether the filesystem fills its device.

use std::{fs::File, io::Read, path::Path};

use super::{During, HostError};

const EXT_OFFSET: usize = 1024;
const EXT_64_BIT_FEATURE: u32 = 0x80;
const BTRFS_OFFSET: usize = 0x1_0000;
/// Enough of the start of a device to hold any of the superblocks.
const READ_BYTES: u64 = 0x1_1000;

/// The size in bytes. `None` for a type of filesystem that Flexor cannot grow.
pub fn filesystem_size(device: &Path, fs_type: &str) -> Result<Option<u64>, HostError> {
    let mut start = vec![];
    File::open(device)
        .and_then(|file| file.take(READ_BYTES).read_to_end(&mut start))
        .during("read", device)?;
    Ok(parse(&start, fs_type))
}

fn parse(start: &[u8], fs_type: &str) -> Option<u64> {
    fn at<const N: usize>(start: &[u8], offset: usize) -> Option<[u8; N]> {
        start.get(offset..)?.first_chunk().copied()
    }
    match fs_type {
        "ext2" | "ext3" | "ext4" => {
            let field = |offset| at(start, EXT_OFFSET + offset).map(u32::from_le_bytes);
            let (low, block_shift, features, high) =
                (field(0x4)?, field(0x18)?, field(0x60)?, field(0x150)?);
            let high = if features & EXT_64_BIT_FEATURE == 0 {
                0
            } else {
                u64::from(high)
            };
            (high << 32 | u64::from(low)).checked_mul(1024_u64.checked_shl(block_shift)?)
        }
        "xfs" => {
            let (block_size, blocks) = (
                u32::from_be_bytes(at(start, 4)?),
                u64::from_be_bytes(at(start, 8)?),
            );
            blocks.checked_mul(block_size.into())
        }
        // This device's share of the filesystem: `dev_item.total_bytes`.
        "btrfs" => at(start, BTRFS_OFFSET + 0xd1).map(u64::from_le_bytes),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_size_is_the_one_that_mkfs_was_given() {
        for (fs_type, mebibytes) in [
            ("ext2", 8),
            ("ext4", 8),
            ("ext4", 1024),
            ("xfs", 320),
            ("btrfs", 128),
        ] {
            let image = tempfile::NamedTempFile::new().unwrap();
            image.as_file().set_len(mebibytes << 20).unwrap();
            let made = Command::new(format!("mkfs.{fs_type}"))
                .arg(image.path())
                .output()
                .unwrap();
            assert!(made.status.success(), "{made:?}");
            image.as_file().set_len(mebibytes << 21).unwrap();
            assert_eq!(
                filesystem_size(image.path(), fs_type).unwrap(),
                Some(mebibytes << 20),
                "{fs_type}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::support::seeded(200))]
        #[test]
        fn only_a_whole_superblock_gives_a_size(start in prop::collection::vec(any::<u8>(), 0..2000)) {
            for (fs_type, needed) in [("ext4", 0x554), ("xfs", 16), ("btrfs", 0x1_00d9), ("vfat", usize::MAX)] {
                prop_assert!(parse(&start, fs_type).is_none() || start.len() >= needed);
            }
        }
    }
}
