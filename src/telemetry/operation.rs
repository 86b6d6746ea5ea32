//! Logs one line at the end of each publish, unpublish, attach and detach.

use std::time::Instant;

use crate::support::describe;

/// Runs an operation, and logs its duration and outcome. The span around it names the pod, the
/// volume and the driver.
pub async fn logged<T, E: std::error::Error>(
    operation: &str,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let began = Instant::now();
    let result = work.await;
    let error = result.as_ref().err().map(|error| describe(error));
    let outcome = if result.is_ok() { "success" } else { "failure" };
    let duration_ms = u64::try_from(began.elapsed().as_millis()).unwrap_or(u64::MAX);
    tracing::info!(outcome, duration_ms, error, "{operation} finished");
    result
}
