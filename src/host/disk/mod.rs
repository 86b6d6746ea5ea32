//! Formats, checks, mounts and grows filesystems with the tools of the host, or of a driver's root.

pub mod block_device;
pub mod disk_set;
pub mod image;
pub mod loop_device;
pub mod quota;
pub mod superblock;

use std::{
    collections::HashMap,
    fs::File,
    io::{Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::Path,
    time::{Duration, Instant},
};

use self::{block_device::BlockDevice, disk_set::DiskSet, loop_device::TemporaryLoop};
use super::{
    During, HostError,
    exec::{
        runner::Runner,
        supervisor::{End, Request},
    },
    files,
    mount::{self, mountinfo},
    off_thread, off_thread_within,
};
use crate::support::abbreviate;

/// The timeout for tools that take longer on a larger disk, and that are harmful to kill.
const LONG_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
const SHORT_TIMEOUT: Duration = Duration::from_secs(90);
const DEVICE_TIMEOUT: Duration = Duration::from_secs(20);
/// How much of each end of a device must be zero for it to count as blank.
const BLANK_SPAN: u64 = 1 << 20;
/// A filesystem leaves the end of its device unused if that part is too small for its own metadata.
const UNUSED_END: u64 = 8 << 20;
/// The host's copy of these is used even if a root has one, which may be BusyBox's or may not fit the
/// host's udev.
const HOST_TOOLS: [&str; 3] = ["blkid", "mount", "udevadm"];
const BTRFS_SYSFS: &str = "/sys/fs/btrfs";

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(
        "the node has no {0} command: install it there, or give the FlexDriver a root image that has it"
    )]
    ToolMissing(String),
    #[error(
        "the blkid command is not that of util-linux, so Flexor cannot tell what the device holds: install that one"
    )]
    ForeignBlkid,
    #[error("{tool} failed ({end}): {output}")]
    Tool {
        tool: String,
        end: String,
        output: String,
    },
    #[error(
        "the driver named the device {0:?}, which did not appear on the node: check its attach call"
    )]
    NoDevice(String),
    #[error(
        "fsck found errors on {device} that it could not repair: run fsck on it by hand. It said: {output}"
    )]
    Damaged { device: String, output: String },
    #[error(
        "the disk that holds the image {0} is full: free some space there, and the volume is tried again"
    )]
    Full(String),
    #[error(
        "cannot grow a {0} filesystem: implement expandfs in the driver, or use ext4, xfs or btrfs"
    )]
    CannotGrow(String),
    #[error(
        "{0} is a copy of a btrfs filesystem that this node has mounted, and this kernel cannot tell the two \
         apart: mount the copy writable once, which gives it an ID of its own"
    )]
    BtrfsCopy(String),
    #[error(
        "{device} has not grown: it has {bytes} bytes, and the claim asks for {wanted}. Enlarge the disk in \
         its storage system, and then start the volume's pod again"
    )]
    NotGrown {
        device: String,
        bytes: u64,
        wanted: i64,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Blank,
    Filesystem(String),
    /// Something that `blkid` can name, such as a partition table or a LUKS header.
    Other(String),
    /// Data with no signature.
    Unknown,
}

/// The disk tools, run under one volume's lock.
pub struct Disks<'a> {
    pub runner: &'a Runner,
    pub lock: &'a Path,
}

impl Disks<'_> {
    /// Returns the runner that has the tool: the driver's root, or else the host.
    fn runner_of(&self, tool: &str) -> Option<Runner> {
        let mut runners = [self.runner.clone(), self.runner.without_root()];
        if HOST_TOOLS.contains(&tool) {
            runners.reverse();
        }
        runners.into_iter().find(|runner| runner.finds(tool))
    }

    /// Runs a tool, and returns its exit code and output if the code is one of `expected`.
    async fn run(
        &self,
        command: &[&str],
        timeout: Duration,
        expected: &[i32],
    ) -> Result<(i32, String), DiskError> {
        let tool = command[0];
        let runner = self
            .runner_of(tool)
            .ok_or_else(|| DiskError::ToolMissing(tool.to_owned()))?;
        // A mount reaches the host only from a folder that the root shares with it.
        let point = command.last().map(Path::new).filter(|_| tool == "mount");
        let argument = |text: &&str| {
            let path = Path::new(text);
            match path.is_absolute() && !path.starts_with("/dev") && Some(path) != point {
                true => format!("{}{text}", runner.host_prefix()),
                false => (*text).to_owned(),
            }
        };
        let request = Request {
            program: tool.into(),
            arguments: command[1..].iter().map(argument).collect(),
            timeout,
            lock: Some((self.lock.to_owned(), tool.to_owned())),
            ..Request::default()
        };
        let folders = point.and_then(Path::parent).map(Path::to_owned);
        let outcome = runner
            .run_with_folders(request, Vec::from_iter(folders))
            .await;
        let output = format!("{}\n{}", outcome.stdout, outcome.stderr)
            .trim()
            .to_owned();
        let end = match outcome.end {
            End::Exited(code) if expected.contains(&code) => return Ok((code, output)),
            End::Exited(code) => format!("exit code {code}"),
            End::Signalled(signal) => format!("signal {signal}"),
            End::TimedOut | End::NeverMounted => format!("no end after {} s", timeout.as_secs()),
            End::Overlapped => "an earlier call still runs".to_owned(),
            End::NotStarted { message, .. } => message,
        };
        Err(DiskError::Tool {
            tool: tool.to_owned(),
            end,
            output: summary(&output),
        })
    }

    /// Waits for udev, where the host runs it, and then for the device's node.
    pub async fn wait_for(&self, device: &str) -> Result<(), DiskError> {
        if Path::new("/run/udev/control").exists()
            && let Err(error) = self
                .run(&["udevadm", "settle", "--timeout=30"], SHORT_TIMEOUT, &[0])
                .await
        {
            tracing::warn!(%error, device, "udev did not settle");
        }
        let start = Instant::now();
        // Require an absolute path, because a tool could read any other as an option.
        while !(device.starts_with('/') && files::resolve(device.as_ref()).await.is_ok()) {
            if !device.starts_with('/') || start.elapsed() > DEVICE_TIMEOUT {
                return Err(DiskError::NoDevice(device.to_owned()));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    pub async fn content(&self, device: &str) -> Result<Content, DiskError> {
        let (code, output) = self
            .run(
                &["blkid", "-p", "-o", "export", device],
                SHORT_TIMEOUT,
                &[0, 2, 8],
            )
            .await?;
        let tags: HashMap<&str, &str> = output
            .lines()
            .filter_map(|line| line.split_once('='))
            .collect();
        // BusyBox's ignores the flags, and its answer would make any device look blank.
        if code == 0 && !tags.contains_key("DEVNAME") {
            return Err(DiskError::ForeignBlkid);
        }
        Ok(
            match (tags.get("PTTYPE"), tags.get("TYPE"), tags.get("USAGE")) {
                _ if code == 8 => {
                    Content::Other("the signatures of several filesystems".to_owned())
                }
                (Some(table), ..) => Content::Other(format!("a {table} partition table")),
                (_, Some(kind), Some(&"filesystem") | None) => {
                    Content::Filesystem((*kind).to_owned())
                }
                (_, Some(kind), _) => Content::Other(format!("{kind} data")),
                // blkid also finds nothing on a device that it cannot read, or whose format it does
                // not know.
                _ if off_thread_within(SHORT_TIMEOUT, Path::new(device), ends_are_zero).await? => {
                    Content::Blank
                }
                _ => Content::Unknown,
            },
        )
    }

    /// Removes the signature that an interrupted [`Self::format`] may have left.
    pub async fn undo_unfinished_format(&self, device: &str) -> Result<(), DiskError> {
        self.wait_for(device).await?;
        let erase = superblock::erase_if_unfinished;
        Ok(off_thread_within(SHORT_TIMEOUT, Path::new(device), erase).await?)
    }

    pub async fn format(&self, device: &str, fs_type: &str) -> Result<(), DiskError> {
        let tool = format!("mkfs.{fs_type}");
        let options: &[&str] = if fs_type.starts_with("ext") {
            &["-F", "-m0"]
        } else {
            &[]
        };
        self.run(
            &[&[&*tool], options, &[device]].concat(),
            LONG_TIMEOUT,
            &[0],
        )
        .await
        .map(drop)
    }

    /// Repairs what is safe to repair. xfs and btrfs do that themselves when mounted.
    pub async fn check(&self, device: &str, fs_type: &str) -> Result<(), DiskError> {
        let tool = format!("fsck.{fs_type}");
        if matches!(fs_type, "xfs" | "btrfs")
            || is_in_use(device).await?
            || self.runner_of(&tool).is_none()
        {
            return Ok(());
        }
        self.fsck(&[&tool, "-a", device], device).await
    }

    async fn fsck(&self, command: &[&str], device: &str) -> Result<(), DiskError> {
        const UNCORRECTED: i32 = 4;
        let (code, output) = self
            .run(command, LONG_TIMEOUT, &Vec::from_iter(0..16))
            .await?;
        if code & UNCORRECTED != 0 {
            return Err(DiskError::Damaged {
                device: device.to_owned(),
                output: summary(&output),
            });
        }
        if code != 0 {
            tracing::warn!(
                device,
                code,
                output = summary(&output),
                "fsck had something to say"
            );
        }
        Ok(())
    }

    pub async fn mount(
        &self,
        device: &str,
        folder: &Path,
        fs_type: &str,
        options: &[String],
    ) -> Result<(), DiskError> {
        // Without `nouuid`, xfs refuses a restored copy while its original is mounted.
        let defaults = if fs_type == "xfs" {
            "defaults,nouuid"
        } else {
            "defaults"
        };
        // An image's `mount` may not know that an image file must have only one loop device.
        let mut own_loop = None;
        if self
            .runner_of("mount")
            .is_some_and(|runner| runner.has_root())
        {
            let is_read_only = options.iter().any(|option| option == "ro");
            let make = move |file: &Path| {
                file.is_file()
                    .then(|| TemporaryLoop::for_mount(file, is_read_only))
                    .transpose()
            };
            own_loop =
                off_thread_within(SHORT_TIMEOUT, &files::resolve(device.as_ref()).await?, make)
                    .await?;
        } else if !Path::new(device).starts_with("/dev") {
            // The host's `mount` takes the first free loop device, which a reserved image may have just left.
            off_thread(loop_device::renew_unused).await?;
        }
        let device = &own_loop
            .as_ref()
            .map_or(device.into(), |own| own.path.to_string_lossy());
        let options = [&[defaults.to_owned()], options].concat().join(",");
        let command = [
            "mount",
            "-t",
            fs_type,
            "-o",
            &options,
            device,
            &folder.to_string_lossy(),
        ];
        self.run(&command, SHORT_TIMEOUT, &[0]).await.map(drop)
    }

    /// Gives a restored btrfs copy its own filesystem ID, which changes only its superblock. This
    /// is needed before Linux 6.7, where btrfs mistakes the copy for a second path to its mounted
    /// original.
    pub async fn separate_btrfs_copy(
        &self,
        device: &str,
        may_write: bool,
    ) -> Result<(), DiskError> {
        if Path::new(BTRFS_SYSFS).join("features/temp_fsid").exists() || is_in_use(device).await? {
            return Ok(());
        }
        let (_, id) = self
            .run(
                &["blkid", "-p", "-s", "UUID", "-o", "value", device],
                SHORT_TIMEOUT,
                &[0],
            )
            .await?;
        if Path::new(BTRFS_SYSFS).join(id).join("devices").exists() {
            if !may_write {
                return Err(DiskError::BtrfsCopy(device.to_owned()));
            }
            self.run(&["btrfstune", "-m", device], LONG_TIMEOUT, &[0])
                .await?;
        }
        Ok(())
    }

    /// Whether the device is larger than its filesystem, as after a restore onto a larger disk.
    pub async fn has_room_to_grow(&self, device: &str, fs_type: &str) -> Result<bool, DiskError> {
        self.refresh_size(device).await?;
        let fs_type = fs_type.to_owned();
        let compare = move |device: &Path| {
            let (used, available) = (
                superblock::filesystem_size(device, &fs_type)?,
                size(device)?,
            );
            Ok(used.is_some_and(|used| available.saturating_sub(used) >= UNUSED_END))
        };
        Ok(off_thread_within(SHORT_TIMEOUT, Path::new(device), compare).await?)
    }

    /// Fails if the device is nearer to a claim's old size than to its new one. The new size itself
    /// would be too strict, because a partition table or a LUKS header takes a part of a disk.
    pub async fn check_has_grown(&self, device: &str, old: i64, new: i64) -> Result<(), DiskError> {
        let bytes = off_thread_within(SHORT_TIMEOUT, Path::new(device), size).await?;
        if new > old && bytes.cast_signed() < old.midpoint(new) {
            return Err(DiskError::NotGrown {
                device: device.to_owned(),
                bytes,
                wanted: new,
            });
        }
        Ok(())
    }

    /// Grows an ext2, ext3 or ext4 filesystem that nothing has mounted. `resize2fs` wants a full
    /// check first.
    pub async fn grow_unmounted(&self, device: &str) -> Result<(), DiskError> {
        self.fsck(&["e2fsck", "-f", "-p", device], device).await?;
        self.run(&["resize2fs", device], LONG_TIMEOUT, &[0])
            .await
            .map(drop)
    }

    pub async fn remount_writable(&self, folder: &Path) -> Result<(), DiskError> {
        self.run(
            &["mount", "-o", "remount,rw", &folder.to_string_lossy()],
            SHORT_TIMEOUT,
            &[0],
        )
        .await?;
        // In a root, the command has changed the filesystem, but only its own copy of the mount.
        Ok(mount::set_read_only(folder, false)?)
    }

    /// Grows the filesystem mounted on `folder` to the size of its device.
    pub async fn grow(&self, folder: &Path) -> Result<(), DiskError> {
        let mount =
            mountinfo::at(folder)?.ok_or_else(|| DiskError::CannotGrow("missing".to_owned()))?;
        let (device, folder) = (mount.source.to_string_lossy(), folder.to_string_lossy());
        let command: &[&str] = match &*mount.fs_type {
            "ext3" | "ext4" => &["resize2fs", &device],
            "xfs" => &["xfs_growfs", "-d", &folder],
            "btrfs" => &["btrfs", "filesystem", "resize", "max", &folder],
            other => return Err(DiskError::CannotGrow(other.to_owned())),
        };
        self.refresh_size(&device).await?;
        self.run(command, LONG_TIMEOUT, &[0]).await.map(drop)
    }

    /// Has the kernel look at the device's size again, and returns that size. A loop device or a SCSI
    /// disk keeps its old size until then.
    pub async fn refresh_size(&self, device: &str) -> Result<u64, DiskError> {
        let refresh = |path: &Path| {
            match BlockDevice::at(path) {
                Some(device) if loop_device::backing_path(&device).is_some() => {
                    loop_device::refresh_size(path)?
                }
                Some(device) => device.rescan(),
                None => {}
            }
            size(path)
        };
        Ok(off_thread_within(SHORT_TIMEOUT, Path::new(device), refresh).await?)
    }
}

/// Whether the device or image file is in use. fsck cannot tell that an image file is mounted, and
/// would replay the journal while the kernel is using the filesystem.
pub async fn is_in_use(device: &str) -> Result<bool, HostError> {
    Ok(!DiskSet::named(device.as_ref(), false)
        .await?
        .busy()
        .await?
        .is_empty())
}

fn summary(output: &str) -> String {
    abbreviate(
        &output.split_whitespace().collect::<Vec<_>>().join(" "),
        500,
    )
}

pub fn size(device: &Path) -> Result<u64, HostError> {
    File::open(device)
        .and_then(|mut file| file.seek(SeekFrom::End(0)))
        .during("measure", device)
}

fn ends_are_zero(device: &Path) -> Result<bool, HostError> {
    let size = size(device)?;
    let file = File::open(device).during("open", device)?;
    let mut span = vec![0; size.min(BLANK_SPAN) as usize];
    let mut are_zero = true;
    // Both ends are read in any case. A read error may be the reason that blkid found no signature.
    for offset in [0, size.saturating_sub(BLANK_SPAN)] {
        file.read_exact_at(&mut span, offset)
            .during("read", device)?;
        are_zero &= span.iter().all(|byte| *byte == 0);
    }
    Ok(are_zero)
}
