//! Runs work that blocks, or may never end, outside the async runtime's worker threads.

use std::{
    any::TypeId,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::runtime::{Handle, RuntimeFlavor};

use super::{During, HostError};
use crate::support::lock;

/// The threads that have outlasted their deadlines: the kind of work, its path, and a token that
/// lives as long as the thread does.
static ABANDONED: Mutex<Vec<(TypeId, PathBuf, Weak<()>)>> = Mutex::new(Vec::new());

/// Runs slow work that is certain to end. Another thread takes over this thread's tasks meanwhile.
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// Runs blocking work on a thread of its own, so that a dead mount cannot use up a shared pool.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, HostError> + Send + 'static,
) -> Result<T, HostError> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new()
        .spawn(move || sender.send(work()).is_ok())
        .during("start", "a thread")?;
    receiver
        .await
        .map_err(io::Error::other)
        .during("wait for", "a thread")?
}

/// Like [`off_thread`], for work on a path that may never respond. The thread is abandoned at the
/// deadline.
///
/// Until that thread ends, the same work on the same path fails at once, so that retries do not
/// leave more threads behind. Work counts as the same if it is the same closure in the source.
pub async fn off_thread_within<
    T: Send + 'static,
    F: FnOnce(&Path) -> Result<T, HostError> + Send + 'static,
>(
    deadline: Duration,
    path: &Path,
    work: F,
) -> Result<T, HostError> {
    let (kind, owned, token) = (TypeId::of::<F>(), path.to_owned(), Arc::new(()));
    let is_stuck = {
        let mut abandoned = lock(&ABANDONED);
        abandoned.retain(|(.., token)| token.strong_count() > 0);
        abandoned
            .iter()
            .any(|(own_kind, own_path, _)| (*own_kind, &**own_path) == (kind, path))
    };
    if !is_stuck {
        let watched = Arc::downgrade(&token);
        let work = move || {
            let _token = token;
            work(&owned)
        };
        match tokio::time::timeout(deadline, off_thread(work)).await {
            Ok(outcome) => return outcome,
            Err(_) => lock(&ABANDONED).push((kind, path.to_owned(), watched)),
        }
    }
    Err(io::Error::from(io::ErrorKind::TimedOut)).during("get an answer from", path)
}

#[cfg(test)]
mod tests {
    use std::sync::{
        RwLock,
        atomic::{AtomicU32, Ordering::SeqCst},
    };

    use super::*;

    #[tokio::test]
    async fn retries_on_a_stalled_path_leave_one_thread_and_work_again_once_it_answers() {
        static STALL: RwLock<()> = RwLock::new(());
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let ask = async |path: &str| {
            let work = |_: &Path| {
                STARTED.fetch_add(1, SeqCst);
                Ok(STALL.read().is_ok())
            };
            off_thread_within(Duration::from_millis(20), Path::new(path), work)
                .await
                .is_ok()
        };
        let (release, released) = std::sync::mpsc::channel::<()>();
        let (stalling, stalled) = std::sync::mpsc::channel();
        std::thread::spawn(move || (STALL.write(), stalling.send(()), released.recv()).2);
        stalled.recv().unwrap();
        for path in ["/stalled/a"; 5].into_iter().chain(["/stalled/b"]) {
            assert!(!ask(path).await);
        }
        while STARTED.load(SeqCst) < 2 {
            tokio::task::yield_now().await;
        }
        assert_eq!(STARTED.load(SeqCst), 2);
        drop(release);
        while !ask("/stalled/a").await {
            tokio::task::yield_now().await;
        }
    }
}
