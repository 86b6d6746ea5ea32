//! Finds and creates loop devices, which present a file as a block device.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LOOP_CLR_FD, LOOP_CTL_ADD, LOOP_CTL_GET_FREE, LOOP_CTL_REMOVE,
    LOOP_GET_STATUS64, LOOP_SET_CAPACITY, LOOP_SET_FD, LOOP_SET_STATUS64, loop_info64,
};

use super::block_device::BlockDevice;
use crate::host::{
    During, HostError,
    mount::mountinfo::{self, Mount},
};

/// Attaching is retried, because another process can take a free loop device first.
const ATTACH_TRIES: u32 = 64;
/// Udev opens a device for a moment after it has lost its file, and an open device cannot be removed.
const REMOVE_TRIES: u32 = 20;
const REMOVE_PAUSE: Duration = Duration::from_millis(10);
const CONTROL: &str = "/dev/loop-control";

/// Returns the path of a loop device's backing file, as it was given. `None` for any other device.
pub fn backing_path(device: &BlockDevice) -> Option<PathBuf> {
    device.attribute("loop/backing_file").map(PathBuf::from)
}

/// The loop device that was given exactly this path, which is a bind mount.
pub fn with_backing_path(path: &Path) -> Option<BlockDevice> {
    let mut named = BlockDevice::all();
    named.retain(|device| backing_path(device).as_deref() == Some(path));
    if named.is_empty() {
        return None;
    }
    // Nodes that share a kernel, as in kind, see each other's devices, and during a move both have this path. To look at the
    // file could hang if it is on a server, and then it is the same file anyway.
    let is_remote = |own: &Mount| {
        own.is_fuse()
            || ["nfs", "cifs", "smb", "ceph", "9p"]
                .iter()
                .any(|kind| own.fs_type.starts_with(kind))
    };
    match mountinfo::at(path) {
        Ok(None) => None,
        Ok(Some(own)) if !is_remote(&own) => named
            .into_iter()
            .find(|device| is_over(device, path) != Some(false)),
        _ => named.into_iter().next(),
    }
}

fn is_over(device: &BlockDevice, file: &Path) -> Option<bool> {
    let (wanted, found) = (
        fs::metadata(file).ok()?,
        status(&File::open(device.path()).ok()?).ok()?,
    );
    Some((found.lo_device, found.lo_inode) == (wanted.dev(), wanted.ino()))
}

/// Returns the loop devices that are backed by a file, through whichever mount they opened it. The
/// path must be canonical.
pub fn over(file: &Path) -> Vec<BlockDevice> {
    let mut devices = BlockDevice::all();
    // Compare the file name first, because querying a device blocks on its backing file's
    // filesystem.
    devices.retain(|device| {
        backing_path(device).is_some_and(|path| path.file_name() == file.file_name())
            && is_over(device, file) == Some(true)
    });
    devices
}

/// Returns the loop device that was given exactly this path, and makes one if there is none. It stays
/// until [`detach`].
pub fn attach(backing: &Path, read_only: bool) -> Result<PathBuf, HostError> {
    match with_backing_path(backing) {
        Some(known) => Ok(known.path()),
        None => create(backing, read_only).map(|(path, _)| path),
    }
}

/// The kernel removes a device that is in use only when its last user closes it.
pub fn detach(backing: &Path) -> Result<(), HostError> {
    with_backing_path(backing).map_or(Ok(()), |device| {
        let outcome = File::open(device.path()).and_then(|opened| request(&opened, LOOP_CLR_FD, 0));
        match outcome {
            // An earlier request has taken effect meanwhile.
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => Ok(()),
            outcome => outcome.map(drop).during("detach", device.path()),
        }
    })
}

/// Makes each unused loop device anew whose discards are forbidden. The kernel would keep that for the device's next user,
/// and Linux 6.12 refuses to allow them again. It never removes a device that has a file or is open.
pub fn renew_unused() -> Result<(), HostError> {
    for device in BlockDevice::all() {
        let Some(number) = (device.path().to_str())
            .and_then(|path| path.strip_prefix("/dev/loop")?.parse().ok())
            .filter(|_| backing_path(&device).is_none() && device.has_discards_forbidden())
        else {
            continue;
        };
        let control = File::open(CONTROL).during("open", Path::new(CONTROL))?;
        for _ in 0..REMOVE_TRIES {
            match request(&control, LOOP_CTL_REMOVE, number) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    std::thread::sleep(REMOVE_PAUSE)
                }
                _ => break,
            }
        }
        // This fails if the device has stayed, or if another process has added it.
        let _ = request(&control, LOOP_CTL_ADD, number);
    }
    Ok(())
}

/// Gives a loop device the present size of its file.
pub fn refresh_size(device: &Path) -> Result<(), HostError> {
    File::open(device)
        .and_then(|opened| request(&opened, LOOP_SET_CAPACITY, 0))
        .map(drop)
        .during("resize", device)
}

/// Returns the path of a new loop device, and the open device. It is read-only if its file was
/// opened so.
fn create(file: &Path, read_only: bool) -> Result<(PathBuf, File), HostError> {
    let open = |path: &Path, is_writable| {
        File::options()
            .read(true)
            .write(is_writable)
            .open(path)
            .during("open", path)
    };
    let (backing, control) = (open(file, !read_only)?, open(Path::new(CONTROL), true)?);
    // An agent may have been killed before it could do this.
    renew_unused()?;
    for tries_left in (0..ATTACH_TRIES).rev() {
        let free =
            request(&control, LOOP_CTL_GET_FREE, 0).during("find a loop device for", file)?;
        let path = PathBuf::from(format!("/dev/loop{free}"));
        let device = match open(&path, true) {
            // Another volume is renewing the device.
            Err(_) if tries_left > 0 => {
                std::thread::sleep(REMOVE_PAUSE);
                continue;
            }
            opened => opened?,
        };
        match request(&device, LOOP_SET_FD, backing.as_raw_fd()) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            outcome => return outcome.during("set up", &path).map(|_| (path, device)),
        }
    }
    Err(io::Error::from(io::ErrorKind::ResourceBusy)).during("find a loop device for", file)
}

/// A loop device that is held open. The kernel removes it when this value and every other user have gone, so
/// a crash cannot leak it. `losetup` cannot make such a device.
pub struct TemporaryLoop {
    pub path: PathBuf,
    _device: File,
}

impl TemporaryLoop {
    /// Creates a loop device for the file. Returns `None` if the path is not a writable file, or if
    /// the file already has a loop device. Two loop devices on one file would have separate caches.
    pub fn unless_present(file: &Path) -> Result<Option<Self>, HostError> {
        (file.is_file() && is_writable(file) && over(file).is_empty())
            .then(|| Self::create(file, false))
            .transpose()
    }

    /// Returns the file's loop device, or a new one, as util-linux's `mount` does.
    pub fn for_mount(file: &Path, read_only: bool) -> Result<Self, HostError> {
        let Some(path) = over(file).first().map(BlockDevice::path) else {
            return Self::create(file, read_only || !is_writable(file));
        };
        let device = File::open(&path).during("open", &path)?;
        // The device may have been removed, and given to another file, before it was opened.
        match over(file).iter().any(|own| own.path() == path) {
            true => Ok(Self {
                path,
                _device: device,
            }),
            false => Err(io::ErrorKind::Interrupted).during("open", &path),
        }
    }

    fn create(file: &Path, read_only: bool) -> Result<Self, HostError> {
        let (path, device) = create(file, read_only)?;
        set_autoclear(&device)
            .inspect_err(|_| drop(request(&device, LOOP_CLR_FD, 0)))
            .during("set up", &path)?;
        Ok(Self {
            path,
            _device: device,
        })
    }
}

fn is_writable(file: &Path) -> bool {
    rustix::fs::access(file, rustix::fs::Access::WRITE_OK).is_ok()
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// Sends an ioctl request whose argument is a number.
#[allow(unsafe_code)]
fn request(device: &File, request: u32, argument: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: the descriptor is open, and none of these requests reads its argument as an address.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), request as _, argument) })
}

#[allow(unsafe_code)]
fn status(device: &File) -> io::Result<loop_info64> {
    // SAFETY: the structure holds only integers, for which zero is valid.
    let mut status: loop_info64 = unsafe { std::mem::zeroed() };
    // SAFETY: the request writes one `loop_info64`, and the address is that of one.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64 as _, &raw mut status) })?;
    Ok(status)
}

#[allow(unsafe_code)]
fn set_autoclear(device: &File) -> io::Result<()> {
    let mut status = status(device)?;
    status.lo_flags |= LO_FLAGS_AUTOCLEAR as u32;
    // SAFETY: the request reads one `loop_info64`, and the address is that of one.
    checked(unsafe {
        libc::ioctl(
            device.as_raw_fd(),
            LOOP_SET_STATUS64 as _,
            &raw const status,
        )
    })
    .map(drop)
}
