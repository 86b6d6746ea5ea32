//! Reads a filesystem's superblock, to tell whether the filesystem fills its device, and whether
//! mkfs finished it.

use std::{
    fs::File,
    io::{Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use crate::host::{During, HostError};

const EXT_OFFSET: usize = 1024;
const EXT_64_BIT_FEATURE: u32 = 0x80;
const XFS_MAGIC: &[u8] = b"XFSB";
/// The offset of `sb_inprogress`.
const XFS_IN_PROGRESS: usize = 126;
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

/// Erases the superblock of an xfs filesystem that mkfs did not finish, and leaves any other alone.
///
/// mkfs writes the signature of ext4 and btrfs last. It writes that of xfs first, with a flag that it
/// clears at the end. The kernel never mounts a filesystem with that flag, so it holds no data.
pub fn erase_if_unfinished(device: &Path) -> Result<(), HostError> {
    let mut sector = [0; 512];
    File::open(device)
        .and_then(|mut file| file.read_exact(&mut sector))
        .during("read", device)?;
    if !sector.starts_with(XFS_MAGIC) || sector[XFS_IN_PROGRESS] == 0 {
        return Ok(());
    }
    // The exclusive open fails if mkfs still runs on the device.
    let exclusive = File::options()
        .write(true)
        .custom_flags(libc::O_EXCL)
        .open(device);
    exclusive
        .and_then(|mut file| file.write_all(&[0; 512]).and_then(|()| file.sync_all()))
        .during("erase an unfinished filesystem on", device)
}

/// The UUID of the ext, xfs or btrfs filesystem that begins so.
pub fn uuid(start: &[u8]) -> Option<&[u8]> {
    let kinds: [(usize, &[u8], usize); 3] = [
        (EXT_OFFSET + 0x38, &[0x53, 0xef], EXT_OFFSET + 0x68),
        (0, XFS_MAGIC, 0x20),
        (BTRFS_OFFSET + 0x40, b"_BHRfS_M", BTRFS_OFFSET + 0x20),
    ];
    let (.., offset) = (kinds.into_iter())
        .find(|(at, magic, _)| start.get(*at..).is_some_and(|own| own.starts_with(magic)))?;
    start.get(offset..offset + 16)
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
    fn the_size_and_the_uuid_are_those_of_mkfs() {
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
            erase_if_unfinished(image.path()).unwrap();
            let mut start = vec![];
            image
                .as_file()
                .take(READ_BYTES)
                .read_to_end(&mut start)
                .unwrap();
            let blkid = Command::new("blkid")
                .args(["-p", "-o", "value", "-s", "UUID"])
                .arg(image.path())
                .output()
                .unwrap();
            assert_eq!(
                hex::encode(uuid(&start).unwrap()),
                String::from_utf8_lossy(&blkid.stdout)
                    .trim()
                    .replace('-', "")
            );
            assert_eq!(
                filesystem_size(image.path(), fs_type).unwrap(),
                Some(mebibytes << 20),
                "{fs_type}"
            );
        }
    }

    #[test]
    fn an_xfs_superblock_that_is_in_progress_is_erased() {
        let mut image = tempfile::NamedTempFile::new().unwrap();
        let mut content = [XFS_MAGIC, &[1; 1020]].concat();
        image.write_all(&content).unwrap();
        erase_if_unfinished(image.path()).unwrap();
        content[..512].fill(0);
        assert_eq!(std::fs::read(image.path()).unwrap(), content);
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
