//! Archives, as Flexor and GNU tar read them.

use super::*;
use crate::archive;

impl Pair {
    fn pack(&self) -> Vec<u8> {
        let mut bytes = vec![];
        archive::pack(&self.volume(), &mut bytes, SIZE, &Progress::default()).unwrap();
        bytes
    }

    fn unpack(&self, bytes: &[u8]) -> Result<()> {
        archive::unpack(bytes, &self.destination(SIZE), &Progress::default())
    }
}

#[test]
fn an_archive_brings_a_random_tree_back_with_flexor_and_with_tar() {
    for seed in 200..212 {
        let pair = Pair::new();
        Editor::new(&pair.source, seed).edit(250);
        Editor::new(&pair.copy, seed + 1).edit(30);
        pair.unpack(&pair.pack())
            .unwrap_or_else(|error| panic!("{seed}: {error}"));
        pair.assert_equal();

        run(
            pair.top.path(),
            "find source -type s -delete; rm -r copy; mkdir copy",
        );
        fs::write(
            pair.top.path().join("plain.tar"),
            zstd::decode_all(&*pair.pack()).unwrap(),
        )
        .unwrap();
        // tar leaves the ACL that a file inherits.
        let inherits = trees::describe(&pair.source)
            .values()
            .any(|own| own.contains("posix_acl_default"));
        run(
            pair.top.path(),
            "tar -xpf plain.tar -C copy --numeric-owner --xattrs --xattrs-include='*' --delay-directory-restore",
        );
        let [source, copy] = [&pair.source, &pair.copy].map(|own| trees::describe(own));
        let is_same = |(name, line): (&PathBuf, &String)| {
            copy[name] == *line || inherits && copy[name].contains("posix_acl")
        };
        assert_eq!(source.len(), copy.len());
        source
            .iter()
            .for_each(|own| assert!(is_same(own), "{seed}: {own:?} {}", copy[own.0]));
    }
}

#[test]
fn an_archive_of_a_device_has_one_sparse_file() {
    let pair = Pair::new();
    let top = pair.top.path();
    run(
        top,
        "rmdir source copy; seq 9000 >source; truncate -s 64M source; head -c 1M /dev/urandom >copy; truncate -s 64M copy",
    );
    pair.unpack(&pair.pack()).unwrap();
    fs::write(
        top.join("plain.tar"),
        zstd::decode_all(&*pair.pack()).unwrap(),
    )
    .unwrap();
    run(
        top,
        "cmp source copy; tar -xf plain.tar; cmp source disk.img; [ $(stat -c %s plain.tar) -lt 99000 ]",
    );
}

#[test]
fn an_archive_that_is_cut_or_changed_is_neither_stored_nor_restored() {
    let (pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(1));
    run(
        &pair.source,
        "mkdir a; seq 9000 >a/b; truncate -s 1M a/b; ln a/b c; ln -s a d",
    );
    let (whole, destination) = (pair.pack(), pair.destination(SIZE));
    archive::store(&*whole, &destination).unwrap();
    for length in [0, 10, whole.len() / 2, whole.len() - 1] {
        archive::store(&whole[..length], &destination).unwrap_err();
    }
    pair.unpack(&whole[..whole.len() / 2]).unwrap_err();
    let plain = zstd::decode_all(&*whole).unwrap();
    for _ in 0..200 {
        let mut changed = plain.clone();
        changed[random.usize(..6000)] = random.choice(*b"0123456789./\n x").unwrap();
        if pair
            .unpack(&zstd::encode_all(&*changed, 1).unwrap())
            .is_ok()
        {
            run(pair.top.path(), "diff -r source copy");
        }
    }
}

/// Snapshots outlast releases, so neither the format nor the digest may change.
#[cfg(feature = "privileged-tests")]
#[test]
fn an_archive_of_the_first_format_is_restored() {
    let pair = Pair::new();
    pair.unpack(include_bytes!(
        "../../../../tests/fixtures/snapshot-v1.tar.zst"
    ))
    .unwrap();
    assert_eq!(
        run(&pair.copy, "cat e; stat -c '%u %h %s' e d/b"),
        "text\n7 1 5\n0 2 1048576"
    );
}
