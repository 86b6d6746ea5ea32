//! Who may connect to a copy's port.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use super::*;
use crate::tls::{Key, accept, connect};

#[test]
fn only_the_two_keys_of_a_copy_connect_and_then_the_port_closes() {
    let [reader, writer, stranger] = [(); 3].map(|()| Key::generate().unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let exchange = |own: &Key, expected: &Key| {
        let (mut stream, mut answer) = (connect(address, own, expected.public()?)?, [0; 2]);
        stream.read_exact(&mut answer).map(|()| answer)
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut stream = accept(
                listener,
                &writer,
                reader.public().unwrap(),
                Duration::from_secs(60),
            )
            .unwrap();
            stream
                .write_all(b"hi")
                .and_then(|()| stream.flush())
                .unwrap();
        });
        let _silent = Vec::from_iter((0..80).map(|_| TcpStream::connect(address).unwrap()));
        exchange(&stranger, &writer).unwrap_err();
        exchange(&reader, &stranger).unwrap_err();
        assert_eq!(exchange(&reader, &writer).unwrap(), *b"hi");
    });
    // A process that another test starts holds a copy of the listener until it runs its program.
    let began = std::time::Instant::now();
    while TcpStream::connect(address).is_ok() {
        assert!(began.elapsed().as_secs() < 60, "the port stays open");
        std::thread::sleep(Duration::from_millis(10));
    }
}
