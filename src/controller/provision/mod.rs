//! This job is the CSI provisioner. Its key is a claim's UID.
//!
//! ```text
//! claim ──▶ attempt ──provision──▶ PersistentVolume
//!              └──failed──▶ delete ──▶ the scheduler chooses again
//! ```

mod attempts;
mod claims;
mod filling;
mod parameters;
mod request;
mod snapshots;
mod source;
mod step;

#[cfg(any(test, fuzzing))]
pub use self::parameters::secret_name;
use self::step::Planner;
pub use self::{claims::unprotect, snapshots::plan as take_snapshot, step::apply};
use super::{cache::Term, objects::Attempt};

pub fn plan(planner: &mut Planner, claim_uid: &str) {
    let snapshot = planner.snapshot;
    let attempt = snapshot.attempts.get(&Attempt::name_for(claim_uid));
    if let Some(unbound) = snapshot.claims.with(Term::ClaimUid(claim_uid)).next() {
        // This also keeps the claim's backoff while its attempt runs.
        planner.retry(claim_uid).was_tried |= attempt.is_some();
        if attempt.is_none() {
            claims::report_if_no_room(planner, unbound);
        }
        if claims::is_waiting(unbound, snapshot) {
            planner.backlog.push("claims");
            if attempt.is_none() {
                claims::plan(planner, unbound);
            }
        }
    }
    if let Some(attempt) = attempt.filter(|own| own.is_readable()) {
        attempts::plan(planner, attempt);
    }
}
