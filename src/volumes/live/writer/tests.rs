//! Tests the atomic and in-place writers, mostly on a private tmpfs.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use proptest::prelude::*;

use super::*;
use crate::host::testing::PrivateTmpfs;

fn writer(volume: &Path, update: Update) -> Writer {
    let plan = Plan {
        sources: vec![],
        root_mode: 0o777,
        group: None,
        mount_points: BTreeSet::new(),
        has_sub_path: false,
        signalled: vec![],
        selinux_level: None,
    };
    Writer::new(volume, update, &plan, 1 << 20)
}

fn keep_unchanged(content: Vec<u8>) -> Result<Bytes, HostError> {
    Ok(content.into())
}

/// Returns the files that a pod sees through the visible names.
fn visible(folder: &Path, prefix: &str) -> Payload {
    let mut seen = Payload::new();
    for entry in files::list(folder).unwrap() {
        let Ok(path) = FilePath::new(&format!("{prefix}{}", files::name_of(&entry))) else {
            continue;
        };
        let stat = entry.metadata().unwrap();
        if stat.is_dir() {
            let inner = visible(&entry, &format!("{}/", path.as_str()));
            assert!(!inner.is_empty(), "{path} is an empty folder");
            seen.extend(inner);
        } else {
            let content = fs::read(&entry).unwrap().into();
            seen.insert(
                path,
                File {
                    content,
                    mode: stat.mode() & 0o7777,
                    owner: stat.uid(),
                    ..File::default()
                },
            );
        }
    }
    seen
}

fn hidden(volume: &Path) -> Vec<String> {
    files::list(volume)
        .unwrap()
        .iter()
        .map(|entry| files::name_of(entry))
        .filter(|name| name.starts_with(".."))
        .collect()
}

fn sweep_all(writer: &mut Writer) {
    while let Some(due) = writer.sweep() {
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
    }
}

fn payloads() -> impl Strategy<Value = Payload> {
    let file = (
        "[xy]{0,3}",
        prop::sample::select(vec![0, 0o400, 0o777]),
        0..2_u32,
        0..3_usize,
    )
        .prop_map(|(content, mode, owner, source)| File {
            content: content.into(),
            mode,
            owner,
            source,
            is_adopted: false,
        });
    prop::collection::btree_map(
        "[ab](/[ab.]c?){0,2}".prop_map(|path| FilePath::new(&path).unwrap()),
        file,
        0..5,
    )
    .prop_filter("paths clash", |payload| {
        payload::check(payload, u64::MAX).is_ok()
    })
}

proptest! {
    #![proptest_config(crate::support::seeded(200))]
    #[test]
    fn a_pod_sees_exactly_each_payload_across_restarts(steps in prop::collection::vec((payloads(), any::<bool>()), 1..6), in_place: bool) {
        let volume = PrivateTmpfs::new(1 << 20);
        let update = if in_place { Update::InPlace } else { Update::Atomic };
        let mut current = writer(&volume, update);
        for (payload, restart) in steps {
            current.write(payload.clone()).unwrap();
            prop_assert_eq!(&visible(&volume, ""), &payload);
            if restart {
                current = writer(&volume, update);
                current.adopt(&keep_unchanged).unwrap();
                prop_assert_eq!(current.written(), &payload);
            }
        }
    }
}

#[test]
fn a_full_tmpfs_keeps_the_last_good_files() {
    for update in [Update::Atomic, Update::InPlace] {
        let volume = PrivateTmpfs::new(256 << 10);
        let (mut writer, good) = (
            writer(&volume, update),
            payload::of(&[("a", "1"), ("b", "1")]),
        );
        writer.write(good.clone()).unwrap();
        let before = hidden(&volume);
        for name in ["b", "new"] {
            let error = writer
                .write(payload::of(&[("a", "2"), (name, &"x".repeat(300 << 10))]))
                .unwrap_err();
            assert_eq!(
                (error.kind(), error.path.starts_with(&*volume)),
                (io::ErrorKind::StorageFull, true)
            );
            assert_eq!((&visible(&volume, ""), &hidden(&volume)), (&good, &before));
        }
        writer.write(payload::of(&[("a", "3")])).unwrap();
        assert_eq!(visible(&volume, ""), payload::of(&[("a", "3")]));
    }
}

#[test]
fn leftovers_are_removed_and_links_are_repaired_without_a_new_generation() {
    let (volume, files) = (PrivateTmpfs::new(1 << 20), payload::of(&[("a", "1")]));
    writer(&volume, Update::Atomic)
        .write(files.clone())
        .unwrap();
    let before = hidden(&volume);
    fs::create_dir_all(volume.join("..2020_01_01_00_00_00.1/half")).unwrap();
    std::os::unix::fs::symlink("..2020_01_01_00_00_00.1", volume.join("..data_tmp")).unwrap();
    std::os::unix::fs::symlink("..data/gone", volume.join("gone")).unwrap();
    fs::remove_file(volume.join("a")).unwrap();

    let mut successor = writer(&volume, Update::Atomic);
    successor.adopt(&keep_unchanged).unwrap();
    successor.write(files.clone()).unwrap();
    sweep_all(&mut successor);
    assert_eq!((visible(&volume, ""), hidden(&volume)), (files, before));
}

#[test]
fn a_deleted_file_counts_for_as_long_as_it_is_open() {
    for update in [Update::Atomic, Update::InPlace] {
        let volume = PrivateTmpfs::new(1 << 20);
        let (mut writer, small) = (writer(&volume, update), payload::of(&[("small", "1")]));
        writer
            .write(payload::of(&[("large", &"x".repeat(500_000))]))
            .unwrap();
        let open = fs::File::open(volume.join("large")).unwrap();
        writer.write(small.clone()).unwrap();
        while hidden(&volume).len() > 2 {
            std::thread::sleep(
                writer
                    .sweep()
                    .unwrap()
                    .saturating_duration_since(Instant::now())
                    .min(Duration::from_millis(50)),
            );
        }
        assert!(writer.memory() + UNCOUNTED > 500_000 && writer.may_keep_old_files());
        drop(open);
        writer.deleted_but_open = writer
            .deleted_but_open
            .map(|(bytes, measured)| (bytes, measured - OPEN_FILES_RECHECK_INTERVAL));
        assert_eq!(
            (writer.sweep(), writer.memory()),
            (None, payload::memory(&small))
        );
    }
}

#[test]
fn nothing_is_written_when_the_tmpfs_is_not_mounted() {
    let folder = tempfile::tempdir_in(env!("OUT_DIR")).unwrap();
    assert!(
        writer(folder.path(), Update::Atomic)
            .write(payload::of(&[("key", "secret")]))
            .is_err()
    );
    assert_eq!(files::list(folder.path()).unwrap(), Vec::<PathBuf>::new());
}

#[test]
fn a_reader_finds_a_whole_generation_at_any_rate_of_writes() {
    let (volume, done) = (PrivateTmpfs::new(8 << 20), AtomicBool::new(false));
    let mut writer = writer(&volume, Update::Atomic);
    let both = |n: usize| payload::of(&[("a", &n.to_string()), ("dir/b", &n.to_string())]);
    writer.write(both(0)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                let began = Instant::now();
                let generation = volume.join(fs::read_link(volume.join("..data")).unwrap());
                let [a, b, by_name] = [
                    generation.join("a"),
                    generation.join("dir/b"),
                    volume.join("dir/b"),
                ]
                .map(|path| fs::read(path).unwrap_or_default());
                // The guarantee only covers a reader that does not stall for longer than the grace
                // period.
                assert!(
                    a == b && !a.is_empty() && !by_name.is_empty()
                        || began.elapsed() > Duration::from_millis(250)
                );
            }
        });
        for n in 1..400 {
            while writer.sweep().is_some() && writer.has_too_many_retired() {
                std::thread::yield_now();
            }
            writer.write(both(n)).unwrap();
        }
        done.store(true, Ordering::Relaxed);
    });
    sweep_all(&mut writer);
    assert_eq!(
        (visible(&volume, ""), hidden(&volume).len()),
        (both(399), 2)
    );
}
