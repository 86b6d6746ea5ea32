//! Carries a copy to another node. The reader sends its terms, gets the destination's model, and sends changes.

use std::{
    io::{self, BufReader, Read, Write},
    sync::Mutex,
    time::SystemTime,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    change::{Change, Sink},
    destination::Destination,
    error::{CopyError, Result},
    model::{Block, Body, Digest, Entry, MAX_MILLIONS, Terms},
    pass::{Progress, lock, threads},
};

/// Agents of two releases meet during an upgrade. Raise this with each change to a message or to a hash.
const VERSION: u32 = 1;
/// This is more than the largest block, and than any message.
const MAX_PART: usize = 5 << 20;
const BUFFER: usize = 64 << 10;
const BLOCKS_PER_MESSAGE: usize = 32 << 10;
/// The longest path has this many folders, with the top one.
const MAX_DEPTH: usize = 2049;
const MAX_NAME: usize = 255;

#[derive(Serialize, Deserialize)]
pub enum Message {
    Change(Vec<u8>, Change),
    /// The changes have made the source as it was at this moment.
    End(Digest, SystemTime),
    /// Asks the receiver to sync and read what it has so far, and then to answer.
    Check,
}

/// The model travels as these, in the order of a walk.
#[derive(Serialize, Deserialize)]
enum Stock {
    Small(Vec<u8>, Digest),
    Large(Vec<u8>),
    Blocks(Vec<Block>),
    Folder(Vec<u8>),
    /// Ends the last `Large` or `Folder`.
    Close,
}

/// Each frame has a message and then data, and each of the two has its length first.
pub struct Frames<S> {
    stream: BufReader<S>,
    unsent: Vec<u8>,
    data: Vec<u8>,
}

impl<S: Read + Write> Frames<S> {
    pub fn new(stream: S) -> Self {
        Self {
            stream: BufReader::with_capacity(BUFFER, stream),
            unsent: vec![],
            data: vec![],
        }
    }

    pub fn send(&mut self, message: &impl Serialize, data: &[u8]) -> Result<()> {
        let head = postcard::to_stdvec(message)
            .map_err(|error| CopyError::Connection(io::Error::other(error)))?;
        self.unsent.extend((head.len() as u32).to_le_bytes());
        self.unsent.extend(head);
        self.unsent.extend((data.len() as u32).to_le_bytes());
        if self.unsent.len() + data.len() < BUFFER {
            self.unsent.extend(data);
            return Ok(());
        }
        self.write(data)
    }

    fn write(&mut self, data: &[u8]) -> Result<()> {
        let stream = self.stream.get_mut();
        let written = stream
            .write_all(&self.unsent)
            .and_then(|()| stream.write_all(data));
        self.unsent.clear();
        written.map_err(CopyError::Connection)
    }

    pub fn flush(&mut self) -> Result<()> {
        self.write(&[])?;
        self.stream.get_mut().flush().map_err(CopyError::Connection)
    }

    fn read_part(&mut self) -> Result<&[u8]> {
        let mut length = [0; 4];
        self.stream
            .read_exact(&mut length)
            .map_err(CopyError::Connection)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_PART {
            return Err(CopyError::Stream("a message that is too long"));
        }
        self.data.resize(length.max(self.data.len()), 0);
        self.stream
            .read_exact(&mut self.data[..length])
            .map_err(CopyError::Connection)?;
        Ok(&self.data[..length])
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, &[u8])> {
        let message = postcard::from_bytes(self.read_part()?);
        Ok((
            message.map_err(|_| CopyError::Stream("a message that cannot be read"))?,
            self.read_part()?,
        ))
    }

    /// Begins a copy, and returns the destination's model. Its names are never used to open a file of the source.
    pub fn greet(&mut self, terms: Terms) -> Result<Entry> {
        self.send(&VERSION, &[])?;
        self.send(&terms, &[])?;
        self.flush()?;
        let (mut open, mut items) = (Vec::<Entry>::new(), 0);
        loop {
            let begin = |name: Vec<u8>, digest, body| match name.len() <= MAX_NAME {
                true => Ok(Entry {
                    name: name.into(),
                    digest,
                    body,
                    ..Entry::default()
                }),
                false => Err(CopyError::Stream("a name that is too long")),
            };
            let (stock, depth) = (self.receive()?.0, open.len());
            items += match &stock {
                Stock::Blocks(blocks) => blocks.len() as u64,
                other => u64::from(!matches!(other, Stock::Close)),
            };
            let closed = match (stock, open.last_mut().map(|own| &mut own.body)) {
                _ if items > MAX_MILLIONS * 1_000_000 || depth > MAX_DEPTH => {
                    return Err(CopyError::TooManyFiles(MAX_MILLIONS));
                }
                (Stock::Small(name, digest), _) => begin(name, digest, Body::Small)?,
                (Stock::Large(name), _) => {
                    open.push(begin(name, Digest::default(), Body::Large(Box::default()))?);
                    continue;
                }
                (Stock::Folder(name), _) => {
                    open.push(begin(
                        name,
                        Digest::default(),
                        Body::Folder(Box::default()),
                    )?);
                    continue;
                }
                (Stock::Blocks(more), Some(Body::Large(blocks))) => {
                    blocks.extend(more);
                    continue;
                }
                (Stock::Close, Some(_)) => open.pop().unwrap_or_default(),
                _ => return Err(CopyError::Stream("a list of files that is out of order")),
            };
            match open.last_mut().map(|own| &mut own.body) {
                Some(Body::Folder(entries)) => entries.push(closed),
                Some(_) => return Err(CopyError::Stream("a file inside a file")),
                None => return Ok(closed),
            }
        }
    }

    fn send_stock(&mut self, entry: Entry) -> Result<()> {
        let name = entry.name.into_vec();
        match entry.body {
            Body::Absent => return Ok(()),
            Body::Small => return self.send(&Stock::Small(name, entry.digest), &[]),
            Body::Large(blocks) => {
                self.send(&Stock::Large(name), &[])?;
                (blocks.chunks(BLOCKS_PER_MESSAGE))
                    .try_for_each(|own| self.send(&Stock::Blocks(own.to_vec()), &[]))?
            }
            Body::Folder(entries) => {
                self.send(&Stock::Folder(name), &[])?;
                entries
                    .into_iter()
                    .try_for_each(|own| self.send_stock(own))?
            }
        }
        self.send(&Stock::Close, &[])
    }
}

impl<S: Read + Write + Send> Sink for Mutex<Frames<S>> {
    fn apply(&self, path: &[u8], change: Change, data: &[u8]) -> Result<()> {
        lock(self).send(&Message::Change(path.to_vec(), change), data)
    }

    fn flush(&self) -> Result<()> {
        lock(self).flush()
    }
}

/// Takes a copy from another node, and verifies it. Returns the moment that it shows.
pub fn receive(
    stream: impl Read + Write + Send,
    destination: &Destination,
    progress: &Progress,
) -> Result<SystemTime> {
    let mut frames = Frames::new(stream);
    if frames.receive::<u32>()?.0 != VERSION {
        return Err(CopyError::Stream(
            "another version of the stream: finish the upgrade of the agents",
        ));
    }
    let terms = frames.receive()?.0;
    let stock = destination.take_stock(terms, progress)?;
    // A deep tree needs the stack of these threads.
    let (digest, moment) = threads()?.install(|| -> Result<_> {
        frames.send_stock(stock)?;
        frames.flush()?;
        loop {
            match frames.receive()? {
                (Message::Change(path, change), data) => destination.apply(&path, change, data)?,
                (Message::End(digest, moment), _) => return Ok((digest, moment)),
                (Message::Check, _) => {
                    destination.check(terms, progress)?;
                    frames.send(&(), &[]).and_then(|()| frames.flush())?;
                }
            }
        }
    })?;
    // The reader may close the connection only now, or the kernel could drop what is still on its way.
    frames.send(&(), &[]).and_then(|()| frames.flush())?;
    destination.verify(terms, digest, progress).map(|()| moment)
}

impl<S: Read + Write> Frames<S> {
    /// Returns when the other node has answered.
    pub fn ask(&mut self, message: &Message) -> Result<()> {
        self.send(message, &[])?;
        self.flush()?;
        self.receive::<()>().map(drop)
    }
}
