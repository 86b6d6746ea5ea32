//! Decides which edits to a volume's Secret end the pause between two tries to heal it.

use std::time::Duration;

use tokio::sync::watch;

/// A tenant decides how often its Secret changes, and must not keep the driver running with that.
const MAX_EARLY_TRIES: u32 = 15;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

pub struct SecretEdits {
    hash: watch::Receiver<Option<u64>>,
    early_tries: u32,
}

impl SecretEdits {
    /// The sender takes the hash of the Secret's content.
    pub fn new() -> (watch::Sender<Option<u64>>, Self) {
        let (sender, hash) = watch::channel(None);
        let early_tries = 0;
        (sender, Self { hash, early_tries })
    }

    /// Returns when an edit may end the pause. Past the limit, it never returns.
    pub async fn next(&mut self) {
        tokio::time::sleep(SHORTEST_PAUSE).await;
        if self.early_tries == MAX_EARLY_TRIES || self.hash.changed().await.is_err() {
            return std::future::pending().await;
        }
        self.early_tries += 1;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, timeout};

    use super::*;

    async fn ends_pause(edits: &mut SecretEdits) -> bool {
        let pause = Duration::from_secs(120);
        timeout(pause, edits.next()).await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn edits_end_fifteen_pauses_and_each_after_a_second() {
        let (secret, mut edits) = SecretEdits::new();
        for hash in 0..15 {
            assert!(!ends_pause(&mut edits).await);
            secret.send_replace(Some(hash));
            let start = Instant::now();
            assert!(ends_pause(&mut edits).await);
            assert_eq!(start.elapsed(), Duration::from_secs(1));
        }
        secret.send_replace(Some(15));
        assert!(!ends_pause(&mut edits).await);
    }

    #[tokio::test(start_paused = true)]
    async fn a_secret_that_is_no_longer_followed_ends_no_pause() {
        let (secret, mut edits) = SecretEdits::new();
        drop(secret);
        assert!(!ends_pause(&mut edits).await);
    }
}
