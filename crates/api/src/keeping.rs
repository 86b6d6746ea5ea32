//! How long the volume of a deleted claim stays, so that a person can bring the claim back.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
use kube::api::ObjectMeta;

/// A parameter of a class, which becomes an annotation of its PersistentVolumes.
pub const KEEP_DELETED: &str = "flexor.dev/keep-deleted-seconds";

/// Has the UID of the claim whose volume is not kept any more. The controller writes it before `delete`, and both that
/// write and the one of `undelete` are conditional, so only one of them wins.
pub const EXPIRED_ANNOTATION: &str = "flexor.dev/expired-for-claim";

pub fn has_expired(volume: &ObjectMeta, claim_uid: &str) -> bool {
    let mark = (volume.annotations.as_ref()).and_then(|all| all.get(EXPIRED_ANNOTATION));
    mark.is_some_and(|uid| uid == claim_uid)
}

#[derive(Debug, thiserror::Error)]
#[error("{KEEP_DELETED} is {0:?}: write a whole number of seconds, such as \"86400\"")]
pub struct InvalidKeepSeconds(String);

pub fn keep_seconds(text: &str) -> Result<u32, InvalidKeepSeconds> {
    (text.trim().parse()).map_err(|_| InvalidKeepSeconds(crate::abbreviate(text, 64)))
}

/// Returns when `delete` may run for a volume that became Released at this time, or `None` if it need not wait.
pub fn kept_until(
    volume: &ObjectMeta,
    released: Option<&Time>,
) -> Result<Option<Timestamp>, InvalidKeepSeconds> {
    let text = (volume.annotations.as_ref()).and_then(|all| all.get(KEEP_DELETED));
    let seconds = text.map_or(Ok(0), |text| keep_seconds(text))?;
    // The API server drops the fraction of a second. With no time at all, waiting is the safe choice.
    let end = released.and_then(|time| {
        time.0
            .checked_add(SignedDuration::from_secs(i64::from(seconds) + 1))
            .ok()
    });
    Ok((seconds > 0).then_some(end.unwrap_or(Timestamp::MAX)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_positive_number_keeps_a_volume_and_other_text_is_an_error() {
        let until = |text: &str, released: Option<&Time>| {
            let annotations = Some([(KEEP_DELETED.to_owned(), text.to_owned())].into());
            kept_until(
                &ObjectMeta {
                    annotations,
                    ..Default::default()
                },
                released,
            )
            .ok()
        };
        let released = Some(&Time(Timestamp::UNIX_EPOCH));
        assert_eq!(
            until(" 60\n", released),
            Some(Timestamp::from_second(61).ok())
        );
        assert_eq!(until("0", None), Some(None));
        assert_eq!(until("60", None), Some(Some(Timestamp::MAX)));
        for text in ["", "1h", "-1", "1.5", "99999999999"] {
            assert_eq!(until(text, released), None, "{text}");
        }
    }
}
