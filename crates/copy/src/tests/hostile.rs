//! A stream, or a source, that tries to leave its volume or to outgrow it.

use std::io::{Cursor, Read, Write};

use super::*;
use crate::{
    attributes::Attributes,
    change::{Change, Sink},
    model::Terms,
    stream::Frames,
};

/// Reads what it is given, and keeps what is written to it.
struct Replay<'a>(Cursor<Vec<u8>>, &'a mut Vec<u8>);

impl Read for Replay<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Replay<'_> {
    fn write(&mut self, data: &[u8]) -> std::io::Result<usize> {
        self.1.write(data)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn no_change_reaches_outside_the_destination() {
    let pair = Pair::new();
    run(&pair.source, "echo precious >file; mkdir folder");
    let (before, destination) = (trees::describe(&pair.source), pair.destination(SIZE));
    let outside = |name: &str| pair.source.join(name).into_os_string().into_encoded_bytes();
    let attributes = |mode| Attributes {
        mode,
        owner: rustix::process::geteuid().as_raw(),
        group: rustix::process::getegid().as_raw(),
        ..Attributes::default()
    };
    let special = |mode| Change::PutSpecial {
        attributes: attributes(mode),
        device: 0,
    };
    let paths = [
        &b"to-file"[..],
        b"to-top/file",
        b"to-top/new",
        b"to-top/folder",
        b"../source/file",
        &outside("file"),
        b"..",
        b"pipe",
    ];
    for path in paths {
        for change in [
            Change::Write { offset: 0 },
            Change::Zero {
                offset: 0,
                length: 4,
            },
            Change::Resize(1),
            Change::SetAttributes(attributes(0o100777)),
            Change::PutFile(attributes(0o100777)),
            Change::MakeFile,
            Change::MakeFolder,
            Change::Remove,
            Change::Link,
            special(0o10777),
        ] {
            destination
                .apply(b"to-file", special(0o120777), &outside("file"))
                .unwrap();
            destination
                .apply(b"to-top", special(0o120777), &outside(""))
                .unwrap();
            // To open this would wait for ever.
            destination.apply(b"pipe", special(0o10600), &[]).unwrap();
            let _ = destination.apply(path, change, b"to-file");
            let _ = destination.apply(b"link", Change::Link, path);
            let _ = destination.apply(b"link", Change::Write { offset: 0 }, b"x");
        }
    }
    assert_eq!(trees::describe(&pair.source), before);
}

#[test]
fn a_copy_does_not_outgrow_its_claim() {
    for script in ["head -c 20M /dev/urandom >file", "seq 20000 | xargs touch"] {
        let pair = Pair::new();
        run(&pair.source, script);
        let outcome = pair.copy_with(true, 2 << 20, |_, _| Ok(()));
        assert!(
            matches!(outcome, Err(CopyError::TooLarge(_))),
            "{outcome:?}"
        );
        let [kibibytes, files] = ["du -sk . | cut -f 1", "ls | wc -l"]
            .map(|own| run(&pair.copy, own).parse::<u64>().unwrap());
        assert!(kibibytes < 2600 && files < 9000, "{kibibytes} {files}");
    }
}

#[test]
fn a_damaged_stream_gives_an_error_or_the_right_copy_on_either_side() {
    let (pair, progress, mut random) = (
        Pair::new(),
        Progress::default(),
        fastrand::Rng::with_seed(7),
    );
    run(
        &pair.source,
        "mkdir a; echo x >a/b; ln a/b c; ln -s a d; seq 4000 >e",
    );
    let (mut greeting, mut stock, mut whole) = (vec![], vec![], vec![]);
    let greet = |answer: Vec<u8>, sent: &mut Vec<u8>| {
        Frames::new(Replay(Cursor::new(answer), sent))
            .greet(Terms::new(SIZE, None))
            .is_ok()
    };
    assert!(!greet(vec![], &mut greeting));
    let answer = |stream: Vec<u8>, sent: &mut Vec<u8>| {
        receive(
            Replay(Cursor::new(stream), sent),
            &pair.destination(SIZE),
            &progress,
        )
    };
    answer(greeting.clone(), &mut stock).unwrap_err();
    let source = pair.volume();
    let mut session = Session::there(
        &source,
        Replay(Cursor::new(stock), &mut whole),
        SIZE,
        &progress,
    )
    .unwrap();
    session.last_pass().unwrap();
    session.finish(SystemTime::UNIX_EPOCH).unwrap_err();
    answer(whole.clone(), &mut vec![]).unwrap();
    let mut full_stock = vec![];
    answer(greeting, &mut full_stock).unwrap_err();
    assert!(greet(full_stock.clone(), &mut vec![]));

    let mut damage = |mut bytes: Vec<u8>| {
        // The messages are at both ends, around the one large file.
        let near_an_end = random.usize(..bytes.len().min(400));
        let at = if random.bool() {
            near_an_end
        } else {
            bytes.len() - 1 - near_an_end
        };
        bytes[at] = random.u8(..);
        bytes
    };
    for _ in 0..300 {
        greet(damage(full_stock.clone()), &mut vec![]);
        run(
            pair.top.path(),
            "chmod -R u+rwx copy; rm -r copy; mkdir copy",
        );
        if answer(damage(whole.clone()), &mut vec![]).is_ok() {
            run(pair.top.path(), "diff -r source copy");
        }
    }
}
