//! Passes over a source that changes.

use std::{os::unix::fs::MetadataExt, sync::atomic::AtomicBool};

use super::*;

#[test]
fn a_copy_follows_random_edits_and_resumes_over_whatever_is_there() {
    for seed in 0..24 {
        let pair = Pair::new();
        let mut editor = Editor::new(&pair.source, seed);
        Editor::new(&pair.copy, seed / 3 * 3).edit(seed as usize % 4 * 40);
        for _ in 0..2 {
            let passes = |session: &mut Session, _: &Progress| {
                for count in [120, 20, 20] {
                    editor.edit(count);
                    next_tick();
                    session.pass()?;
                    if seed % 4 > 1 {
                        session.check()?;
                    }
                }
                editor.edit(20);
                Ok(())
            };
            pair.copy_with(seed % 2 == 0, SIZE, passes)
                .unwrap_or_else(|error| panic!("{seed}: {error}"));
            pair.assert_equal();
        }
    }
}

#[test]
fn a_change_to_the_copy_after_its_check_is_still_found() {
    for is_remote in [false, true] {
        let pair = Pair::new();
        fs::write(pair.source.join("file"), "right").unwrap();
        next_tick();
        let passes = |session: &mut Session, _: &Progress| {
            session.pass()?;
            next_tick();
            session.check()?;
            run(
                &pair.copy,
                "printf wrong >file; touch -r ../source/file file",
            );
            Ok(())
        };
        assert!(pair.copy_with(is_remote, SIZE, passes).is_err());
    }
}

#[test]
fn edits_in_the_middle_of_passes_lead_to_the_same_copy() {
    for seed in 100..108 {
        let (pair, has_ended) = (Pair::new(), AtomicBool::new(false));
        let mut editor = Editor::new(&pair.source, seed);
        let passes = |session: &mut Session, _: &Progress| {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    editor.edit(600);
                    has_ended.store(true, Relaxed);
                });
                while !has_ended.load(Relaxed) {
                    session.pass()?;
                }
                Ok(())
            })
        };
        pair.copy_with(seed % 2 == 0, SIZE, passes)
            .unwrap_or_else(|error| panic!("{seed}: {error}"));
        pair.assert_equal();
    }
}

#[test]
fn a_later_pass_reads_only_changed_files_and_writes_only_changed_blocks() {
    let pair = Pair::new();
    run(
        &pair.source,
        "head -c 1M /dev/urandom >still; ln still twin; head -c 2M /dev/urandom >busy",
    );
    next_tick();
    let passes = |session: &mut Session, progress: &Progress| {
        session.pass()?;
        // An equal block is not written again, so this stays until the verification.
        run(&pair.copy, "printf damage | dd of=busy conv=notrunc");
        run(
            &pair.source,
            "touch -r busy ../time; printf x | dd of=busy bs=1M seek=1 conv=notrunc; touch -r ../time busy",
        );
        session.pass()?;
        assert_eq!(progress.bytes.load(Relaxed), 5 << 20);
        assert_eq!(fs::read(pair.copy.join("busy")).unwrap()[1 << 20], b'x');
        Ok(())
    };
    assert!(matches!(
        pair.copy_with(false, SIZE, passes),
        Err(CopyError::WrongContent)
    ));
    pair.copy().unwrap();
    pair.assert_equal();
}

#[test]
#[allow(unsafe_code, reason = "the test is about a mapped file")]
fn a_write_to_a_mapped_page_that_was_dirty_already_is_noticed() {
    for top in ["/var/tmp", "/dev/shm"] {
        let source = tempfile::tempdir_in(top).unwrap();
        let pair = Pair {
            source: source.path().to_owned(),
            ..Pair::new()
        };
        let file = fs::File::create_new(pair.source.join("mapped")).unwrap();
        file.set_len(1 << 20).unwrap();
        // SAFETY: nothing else changes the file.
        let mut pages = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
        pages[5000] = 1;
        next_tick();
        pair.copy_with(false, SIZE, |session, _| {
            session.pass().map(|()| pages[5000] = 2)
        })
        .unwrap();
        pair.assert_equal();
    }
}

#[test]
fn holes_stay_holes_and_take_no_time() {
    let pair = Pair::new();
    run(
        &pair.source,
        "truncate -s 8T huge; printf x | dd of=huge bs=1G seek=4000 conv=notrunc",
    );
    pair.copy_with(true, 1 << 20, |_, _| Ok(())).unwrap();
    let (copy, mut byte) = (fs::File::open(pair.copy.join("huge")).unwrap(), [0]);
    copy.read_exact_at(&mut byte, 4000 << 30).unwrap();
    let found = copy.metadata().unwrap();
    assert_eq!(
        (&byte, found.len(), found.blocks() < 64),
        (b"x", 8 << 40, true)
    );
}

#[test]
fn a_raw_device_is_one_file_whose_old_content_goes() {
    for is_remote in [false, true] {
        let pair = Pair::new();
        let script = "rmdir source copy; head -c 1000K /dev/urandom >source; truncate -s 3M source; head -c 4M /dev/urandom >copy";
        run(pair.top.path(), script);
        let edit = || {
            drop(run(
                pair.top.path(),
                "dd if=/dev/zero of=source bs=10K seek=5 count=9 conv=notrunc",
            ))
        };
        pair.copy_with(is_remote, SIZE, |session, _| {
            session.pass().map(|()| edit())
        })
        .unwrap();
        assert_eq!(
            run(pair.top.path(), "cmp -n 3M source copy; stat -c %s copy"),
            "4194304"
        );
    }
}

#[test]
fn a_device_that_does_not_fit_or_that_grows_gives_no_copy() {
    let pair = Pair::new();
    run(
        pair.top.path(),
        "rmdir source copy; truncate -s 2M source; truncate -s 1M copy",
    );
    assert!(matches!(pair.copy(), Err(CopyError::SmallDevice(_))));
    let grow = |name| drop(run(pair.top.path(), &format!("truncate -s 3M {name}")));
    grow("copy");
    let outcome = pair.copy_with(false, SIZE, |session, _| {
        session.pass().map(|()| grow("source"))
    });
    assert!(matches!(outcome, Err(CopyError::Grown)));
}

#[test]
fn the_longest_path_is_copied_and_a_longer_one_is_refused() {
    let pair = Pair::new();
    run(&pair.source, "mkdir -p $(printf 'a/%.0s' $(seq 2047))a");
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit {
        current: limit.maximum,
        ..limit
    };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    for _ in 0..2 {
        pair.copy_with(true, SIZE, |_, _| Ok(())).unwrap();
    }
    assert_eq!(run(&pair.copy, "find . -mindepth 2048 -printf x"), "x");
    run(&pair.source, "mv a b; mkdir a; mv b a");
    assert!(
        pair.copy()
            .unwrap_err()
            .to_string()
            .contains("A path may have 4,095 bytes")
    );
    run(pair.top.path(), "rm -r source copy");
}

#[cfg(feature = "privileged-tests")]
#[test]
#[allow(unsafe_code, reason = "the mount needs a namespace of its own")]
fn files_share_their_blocks_where_the_filesystem_can() {
    use rustix::mount::MountPropagationFlags;
    // SAFETY: the threads still share their descriptors.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS) }.unwrap();
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )
    .unwrap();
    let pair = Pair::new();
    let script = "truncate -s 300M disk; mkfs.xfs -q disk; mount -o loop disk $PWD; cd $PWD; mkdir source copy";
    run(pair.top.path(), script);
    // There is no room for a second one.
    run(&pair.source, "head -c 150M /dev/urandom >large");
    let edit = || {
        drop(run(
            &pair.source,
            "printf x | dd of=large bs=1M seek=9 conv=notrunc",
        ))
    };
    pair.copy_with(false, SIZE, |session, _| session.pass().map(|()| edit()))
        .unwrap();
    run(
        pair.top.path(),
        "cmp source/large copy/large; umount -l $PWD",
    );
}
