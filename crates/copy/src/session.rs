//! A session is one try of a copy, as the side that reads the source runs it.

use std::{
    io::{Read, Write},
    sync::Mutex,
    time::SystemTime,
};

use rustix::fs::{Advice, fadvise};

use crate::{
    change::{Change, Sink},
    destination::Destination,
    error::{CopyError, During, Result},
    model::{Entry, Terms},
    pass::{Outcome, Pass, Progress, lock, threads},
    stream::{Frames, Message},
    volume::Volume,
};

/// One more pass always fills the gaps of a source that stands still.
const LAST_PASSES: usize = 2;

pub trait Stream: Read + Write + Send {}
impl<S: Read + Write + Send> Stream for S {}

enum Target<'a> {
    Here(&'a Destination),
    There(Mutex<Frames<Box<dyn Stream + 'a>>>),
}

impl Target<'_> {
    fn sink(&self) -> &dyn Sink {
        match self {
            Self::Here(destination) => *destination,
            Self::There(frames) => frames,
        }
    }
}

pub struct Session<'a> {
    source: &'a Volume,
    target: Target<'a>,
    progress: &'a Progress,
    terms: Terms,
    model: Entry,
    last: Outcome,
    threads: rayon::ThreadPool,
}

impl<'a> Session<'a> {
    /// What the destination has from an earlier try is not written again. `size` is that of the claim.
    pub fn here(
        source: &'a Volume,
        destination: &'a Destination,
        size: u64,
        progress: &'a Progress,
    ) -> Result<Self> {
        let terms = Terms::new(size, source.device_size()?);
        let model = destination.take_stock(terms, progress)?;
        Self::new(source, Target::Here(destination), terms, model, progress)
    }

    /// The same, with [`crate::receive`] at the other end of the stream.
    pub fn there(
        source: &'a Volume,
        stream: impl Stream + 'a,
        size: u64,
        progress: &'a Progress,
    ) -> Result<Self> {
        let terms = Terms::new(size, source.device_size()?);
        let mut frames = Frames::new(Box::new(stream) as Box<dyn Stream>);
        let model = frames.greet(terms)?;
        Self::new(source, Target::There(frames.into()), terms, model, progress)
    }

    fn new(
        source: &'a Volume,
        target: Target<'a>,
        terms: Terms,
        model: Entry,
        progress: &'a Progress,
    ) -> Result<Self> {
        let (last, threads) = (Outcome::default(), threads()?);
        Ok(Self {
            source,
            target,
            progress,
            terms,
            model,
            last,
            threads,
        })
    }

    fn run(&mut self, is_last: bool) -> Result<()> {
        let pass = Pass::new(self.source, self.target.sink(), self.terms, self.progress);
        let (pass, model) = (
            pass.after(std::mem::take(&mut self.last), is_last),
            &mut self.model,
        );
        self.last = self.threads.install(|| pass.run(model))?;
        Ok(())
    }

    /// Sends what has changed, while the source may be written to.
    pub fn pass(&mut self) -> Result<()> {
        self.run(false)
    }

    /// Has the destination sync and read what it has so far. [`Self::finish`] then takes time only for later changes.
    pub fn check(&self) -> Result<()> {
        match &self.target {
            Target::Here(destination) => destination.check(self.terms, self.progress),
            Target::There(frames) => lock(frames).ask(&Message::Check),
        }
    }

    /// Sends the last changes. Nothing may write to the source until this returns.
    pub fn last_pass(&mut self) -> Result<()> {
        if self.source.device_size()? != self.terms.device_size {
            return Err(CopyError::Grown);
        }
        for _ in 0..LAST_PASSES {
            if self.source.is_device {
                // A pod's direct writes can pass by the pages that an earlier pass has read.
                fadvise(&self.source.top, 0, None, Advice::DontNeed).during("read", b"")?;
            }
            self.run(true)?;
            if !self.last.has_gaps {
                return Ok(());
            }
        }
        Err(CopyError::NotStill)
    }

    /// Completes the copy without the source. On one node it is then synced and verified. On two, the receiver does that.
    pub fn finish(self, moment: SystemTime) -> Result<()> {
        self.threads.install(|| drop(self.model));
        for links in self.last.links.into_values() {
            let (first, _) = links.first.ok_or(CopyError::NotStill)?;
            (links.others.iter())
                .try_for_each(|path| self.target.sink().apply(path, Change::Link, &first))?;
        }
        match &self.target {
            Target::Here(destination) => {
                destination.verify(self.terms, self.last.digest, self.progress)
            }
            Target::There(frames) => lock(frames).ask(&Message::End(self.last.digest, moment)),
        }
    }
}
