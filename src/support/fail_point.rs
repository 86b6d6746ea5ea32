//! Fail points are steps at which a test can kill the process.

/// Marks a step after which tests may kill the process. Does nothing without the `fail-points`
/// feature.
#[cfg(not(feature = "fail-points"))]
pub fn fail_point(_step: &str) {}

/// Decrements the number in a file. At zero, writes the step's name there and kills the process.
#[cfg(feature = "fail-points")]
pub fn fail_point(step: &str) {
    const COUNTDOWN: &str = "/run/flexor-fail-point";
    static COUNTDOWN_LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _guard = super::locks::lock(&COUNTDOWN_LOCK);
    match std::fs::read_to_string(COUNTDOWN)
        .ok()
        .and_then(|text| text.trim().parse::<u32>().ok())
    {
        Some(0) => {
            let _ = std::fs::write(COUNTDOWN, format!("killed: {step}"));
            let _ = rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            );
        }
        Some(left) => drop(std::fs::write(COUNTDOWN, (left - 1).to_string())),
        None => {}
    }
}
