//! Limits the size of a folder with a project quota, which xfs and ext4 have.

use std::{fs::File, io, ops::Range, os::fd::AsRawFd, path::Path};

use linux_raw_sys::{
    general::{FS_XFLAG_PROJINHERIT, fsxattr},
    ioctl::{FS_IOC_FSGETXATTR, FS_IOC_FSSETXATTR},
};
use rustix::fs::{XattrFlags, fsetxattr, getxattr};

use crate::host::{During, HostError, mount::mountinfo};

/// Administrators count from 1, and the kubelet from 1048577.
const OWN_IDS: Range<u32> = 500_000..1_000_000;
/// Root in a pod can change its folder's project, but cannot see or change this attribute.
const ID_ATTRIBUTE: &str = "trusted.flexor.project";
const PROJECT_QUOTA: libc::c_int = 2;
const GET_NEXT_QUOTA: libc::c_int = 0x80_0009;
/// The unit of a limit.
const BLOCK: u64 = 1024;

/// The kernel's `if_nextdqblk`, which begins with its `if_dqblk`.
#[repr(C)]
#[derive(Default)]
struct Entry {
    hard_blocks: u64,
    soft_blocks: u64,
    used_bytes: u64,
    inode_limits: [u64; 2],
    used_inodes: u64,
    grace_times: [u64; 2],
    valid: u32,
    id: u32,
}

/// An open folder on a filesystem that enforces project quotas.
pub struct Quotas<'a> {
    path: &'a Path,
    folder: File,
}

/// The project that Flexor has given this very folder.
pub fn project_of(folder: &Path) -> Option<u32> {
    let mut text = [0; 16];
    let length = getxattr(folder, ID_ATTRIBUTE, &mut text).ok()?;
    (str::from_utf8(&text[..length]).ok()?.parse().ok()).filter(|id| OWN_IDS.contains(id))
}

impl<'a> Quotas<'a> {
    /// Returns `None` if the folder's filesystem has none, or the kernel is older than 5.14.
    pub fn at(path: &'a Path) -> Result<Option<Self>, HostError> {
        let (resolved, table) = (
            path.canonicalize().during("resolve", path)?,
            mountinfo::read()?,
        );
        if !mountinfo::holder(&table, &resolved).is_some_and(|own| own.has_fs_option("prjquota")) {
            return Ok(None);
        }
        let folder = File::open(path).during("open", path)?;
        let quotas = Self { path, folder };
        match quotas.read(libc::Q_GETQUOTA, OWN_IDS.start) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(None),
            outcome => outcome.map(|_| Some(quotas)),
        }
    }

    #[allow(unsafe_code)]
    fn control(&self, command: libc::c_int, id: u32, entry: &mut Entry) -> io::Result<()> {
        let (folder, command) = (self.folder.as_raw_fd(), libc::QCMD(command, PROJECT_QUOTA));
        // SAFETY: each command reads or writes one `if_dqblk` or `if_nextdqblk`, and `Entry` has that layout.
        let result =
            unsafe { libc::syscall(libc::SYS_quotactl_fd, folder, command, id, &raw mut *entry) };
        (result == 0)
            .then_some(())
            .ok_or_else(io::Error::last_os_error)
    }

    fn read(&self, command: libc::c_int, id: u32) -> Result<Option<Entry>, HostError> {
        let mut entry = Entry::default();
        match self.control(command, id, &mut entry) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            outcome => outcome
                .map(|()| Some(entry))
                .during("read the quotas of", self.path),
        }
    }

    #[allow(unsafe_code)]
    fn attributes(&self, change: Option<u32>) -> Result<u32, HostError> {
        let send = |request: u32, attributes: &mut fsxattr| {
            // SAFETY: both requests take the address of one `fsxattr`.
            let result =
                unsafe { libc::ioctl(self.folder.as_raw_fd(), request as _, &raw mut *attributes) };
            ((result == 0)
                .then_some(())
                .ok_or_else(io::Error::last_os_error))
            .during("use the project of", self.path)
        };
        // SAFETY: the structure holds only integers, for which zero is valid.
        let mut attributes: fsxattr = unsafe { std::mem::zeroed() };
        send(FS_IOC_FSGETXATTR, &mut attributes)?;
        if let Some(id) = change {
            (attributes.fsx_projid, attributes.fsx_xflags) =
                (id, attributes.fsx_xflags | FS_XFLAG_PROJINHERIT);
            send(FS_IOC_FSSETXATTR, &mut attributes)?;
        }
        Ok(attributes.fsx_projid)
    }

    /// Whether the folder is in a project that is not Flexor's. A project of its own would escape that one's limit.
    pub fn is_in_foreign_project(&self) -> Result<bool, HostError> {
        Ok(self.attributes(None)? != 0 && project_of(self.path).is_none())
    }

    /// How much Flexor's folders on this filesystem may still grow.
    pub fn promised(&self) -> Result<u64, HostError> {
        let (mut next, mut sum) = (OWN_IDS.start, 0_u64);
        while let Some(entry) = self
            .read(GET_NEXT_QUOTA, next)?
            .filter(|own| OWN_IDS.contains(&own.id))
        {
            // A folder that was removed by hand leaves its limit behind.
            if entry.used_inodes > 0 {
                sum = sum.saturating_add(
                    (entry.hard_blocks.saturating_mul(BLOCK)).saturating_sub(entry.used_bytes),
                );
            }
            next = entry.id + 1;
        }
        Ok(sum)
    }

    pub fn limit(&self, id: u32) -> Result<u64, HostError> {
        Ok(self
            .read(libc::Q_GETQUOTA, id)?
            .map_or(0, |own| own.hard_blocks * BLOCK))
    }

    /// With 0, the project has no limit.
    pub fn set_limit(&self, id: u32, bytes: u64) -> Result<(), HostError> {
        let mut entry = Entry {
            hard_blocks: bytes.div_ceil(BLOCK),
            valid: libc::QIF_BLIMITS,
            ..Entry::default()
        };
        self.control(libc::Q_SETQUOTA, id, &mut entry)
            .during("set the quota of", self.path)?;
        self.folder.sync_all().during("sync", self.path)
    }

    /// Gives an empty folder a project that its files will inherit. Each step can be repeated.
    pub fn assign_project(&self) -> Result<u32, HostError> {
        let mut own = project_of(self.path);
        let id = loop {
            if let Some(id) = own {
                break id;
            }
            let id = fastrand::u32(OWN_IDS);
            own = (self
                .read(libc::Q_GETQUOTA, id)?
                .is_none_or(|entry| entry.used_inodes == 0))
            .then_some(id);
        };
        fsetxattr(
            &self.folder,
            ID_ATTRIBUTE,
            id.to_string().as_bytes(),
            XattrFlags::empty(),
        )
        .during("mark", self.path)?;
        self.attributes(Some(id))
    }
}
