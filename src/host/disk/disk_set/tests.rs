//! Tests with real mounts and loop devices that a disk counts as free only after the kernel has
//! released it.

use std::{
    fs::{self, File},
    io::Read,
    process::{Child, Command, Stdio},
};

use super::*;
use crate::host::{disk::loop_device::TemporaryLoop, files, mount, testing::PrivateTmpfs};

/// A filesystem in an image, which is mounted on `volumes/a`.
struct Mounted {
    root: PrivateTmpfs,
    folder: PathBuf,
    disks: DiskSet,
}

impl Mounted {
    fn new(fs_type: &str) -> Self {
        let root = PrivateTmpfs::new(256 << 20);
        let script = format!(
            "mkdir -p volumes/a; truncate -s 128M image; mkfs.{fs_type} -q image; mount image volumes/a"
        );
        run(&root, &script);
        let folder = root.join("volumes/a");
        let disks =
            DiskSet::mounted_under(&folder, |point| point.starts_with(root.join("volumes")))
                .unwrap();
        assert!(!disks.is_empty());
        Self {
            root,
            folder,
            disks,
        }
    }

    async fn state(&self) -> String {
        match self
            .disks
            .settle(|point| point.starts_with(self.root.join("volumes")))
            .await
            .unwrap()
        {
            DiskState::Free => "free".to_owned(),
            DiskState::Shared(_, point) => format!("shared with {}", files::name_of(&point)),
            DiskState::Held(in_use) => in_use.to_string(),
        }
    }
}

fn run(folder: &Path, script: &str) {
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// A process in a mount namespace of its own. It ends when its input is closed.
fn copy_namespace() -> Child {
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "sh", "-c", "echo; exec cat"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child
}

#[tokio::test]
async fn a_lazy_unmount_does_not_free_a_disk() {
    for fs_type in ["ext4", "btrfs"] {
        let volume = Mounted::new(fs_type);
        let file = File::create(volume.folder.join("file")).unwrap();
        mount::detach(&volume.folder).unwrap();
        let state = volume.state().await;
        assert!(
            state.contains(&format!("process {} ", std::process::id())),
            "{fs_type}: {state}"
        );
        drop(file);
        assert_eq!(volume.state().await, "free");
    }
}

#[tokio::test]
async fn removing_the_mount_point_frees_a_disk_that_another_namespace_has_a_copy_of() {
    let volume = Mounted::new("ext4");
    let mut other = copy_namespace();
    mount::unmount_top(&volume.folder).unwrap();
    fs::write(volume.folder.join("note"), "left by the driver").unwrap();
    let state = volume.state().await;
    assert!(
        state.contains(&format!(
            "whose namespace has it mounted at {:?}",
            volume.folder
        )),
        "{state}"
    );
    assert!(files::remove_mount_point(&volume.folder, &volume.root.join("kept")).unwrap());
    assert_eq!(volume.state().await, "free");
    assert_eq!(
        fs::read_to_string(volume.root.join("kept/note")).unwrap(),
        "left by the driver"
    );
    other.wait().unwrap();
}

#[tokio::test]
async fn a_disk_may_stay_mounted_for_whoever_mounted_it_first() {
    let mut volume = Mounted::new("ext4");
    run(
        &volume.root,
        "mkdir host volumes/b; mount --bind volumes/a volumes/b; umount volumes/a",
    );
    assert_eq!(volume.state().await, "shared with b");
    run(
        &volume.root,
        "mount --bind volumes/b host; umount volumes/b; mount --bind host volumes/a",
    );
    let is_volume_folder = |point: &Path| point.starts_with(volume.root.join("volumes"));
    volume.disks = DiskSet::mounted_under(&volume.folder, is_volume_folder).unwrap();
    mount::unmount_top(&volume.folder).unwrap();
    assert_eq!(volume.state().await, "free");

    // Once the driver's own mount has gone too, an open file holds the disk. Another namespace's
    // copy does not.
    let (mut other, file) = (
        copy_namespace(),
        File::create(volume.root.join("host/file")).unwrap(),
    );
    mount::detach(&volume.root.join("host")).unwrap();
    assert!(volume.state().await.contains("is still in use"));
    drop(file);
    assert_eq!(
        (volume.state().await, volume.root.join("host").is_dir()),
        ("free".to_owned(), true)
    );
    other.wait().unwrap();
}

#[tokio::test]
async fn an_image_is_in_use_for_as_long_as_its_loop_device_is() {
    let volume = Mounted::new("ext4");
    let path = volume.root.join("image");
    let image = DiskSet::named(&path, false).await.unwrap();
    assert!(TemporaryLoop::unless_present(&path).unwrap().is_none());
    mount::unmount_top(&volume.folder).unwrap();
    assert_eq!(volume.state().await, "free");
    // The second loop device may get the same name as the first, but it is a different device.
    let second = TemporaryLoop::unless_present(&path).unwrap().unwrap();
    assert_eq!(
        (image.busy().await.unwrap().len(), volume.state().await),
        (1, "free".to_owned())
    );
    drop(second);
    assert!(matches!(
        image.settle(|_| false).await.unwrap(),
        DiskState::Free
    ));
}

#[tokio::test]
async fn a_daemon_that_opened_the_device_first_does_not_count_as_a_holder() {
    let volume = Mounted::new("ext4");
    let device = volume.disks.devices.first().unwrap().path();
    let writer = || {
        let input = File::options().write(true).open(&device).unwrap();
        Command::new("cat")
            .stdin(Stdio::piped())
            .stderr(input)
            .spawn()
            .unwrap()
    };
    let mut daemon = writer();
    assert!(volume.disks.open_files().await.is_none());
    let raw = DiskSet::named(&device, true).await.unwrap();
    let mut late = writer();
    let writers = Holders::writers_of(&volume.disks.devices.first().unwrap().number())
        .without(&raw.driver_pids)
        .pids();
    assert!(
        writers.contains(&late.id().cast_signed()) && !writers.contains(&daemon.id().cast_signed())
    );
    daemon.wait().and(late.wait()).unwrap();
}
