//! ServiceAccount tokens, bound to the pod and renewed before they expire.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use k8s_openapi::{
    api::{
        authentication::v1::{BoundObjectReference, TokenRequest, TokenRequestSpec},
        core::v1::ServiceAccount,
    },
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use serde::Deserialize;

use super::feed::{Entries, Feed};
use crate::{
    cluster::{ApiError, call, pod::PodId},
    support::Backoff,
};

const LONGEST_USE: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub struct TokenSpec {
    pub pod: PodId,
    pub service_account: String,
    /// Absent: the API server's own.
    pub audience: Option<String>,
    pub seconds: i64,
}

#[derive(Deserialize)]
struct Claims {
    iat: i64,
    exp: i64,
}

impl Claims {
    fn of(token: &[u8]) -> Option<Self> {
        serde_json::from_slice(
            &BASE64_URL_SAFE_NO_PAD.decode(token.split(|byte| *byte == b'.').nth(1)?).ok()?,
        )
        .ok()
    }
}

impl TokenSpec {
    /// `adopted` is the token that the volume already holds, which is kept until it is due.
    pub fn feed(self, client: Client, adopted: Option<Bytes>) -> Feed {
        Feed::spawn(async move |publisher| {
            let publish = |token| publisher.set(Some(Entries::from([(String::new(), token)])), String::new());
            if let Some((claims, token)) = adopted.and_then(|token| Some((Claims::of(&token)?, token))) {
                publish(token);
                let age = Timestamp::now().as_second().saturating_sub(claims.iat).try_into().unwrap_or(0);
                tokio::time::sleep(self.useful_life(Some(&claims)).saturating_sub(Duration::from_secs(age)))
                    .await;
            }
            let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(10));
            loop {
                match self.mint(client.clone()).await {
                    Ok(token) => {
                        let life = self.useful_life(Claims::of(&token).as_ref());
                        publish(token);
                        backoff.reset();
                        // Jitter, so that pods that started together do not renew together.
                        tokio::time::sleep(life.mul_f64(1.0 - fastrand::f64() / 100.0)).await;
                    }
                    Err(error) => {
                        publisher.fail(error);
                        backoff.wait().await;
                    }
                }
            }
        })
    }

    /// The API server may shorten a token's life, and may stretch it past what a client should rely on.
    fn useful_life(&self, claims: Option<&Claims>) -> Duration {
        let granted =
            claims.map_or(self.seconds, |claims| claims.exp.saturating_sub(claims.iat).min(self.seconds));
        Duration::from_secs(granted.max(10).cast_unsigned()).mul_f64(0.8).min(LONGEST_USE)
    }

    async fn mint(&self, client: Client) -> Result<Bytes, ApiError> {
        let PodId { namespace, name, uid } = self.pod.clone();
        let pod = BoundObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            name: Some(name),
            uid: Some(uid),
        };
        let spec = TokenRequestSpec {
            audiences: self.audience.iter().cloned().collect(),
            bound_object_ref: Some(pod),
            expiration_seconds: Some(self.seconds),
        };
        let (accounts, request) = (
            Api::<ServiceAccount>::namespaced(client, &namespace),
            TokenRequest { spec, ..Default::default() },
        );
        let answer =
            call(accounts.create_token_request(&self.service_account, &PostParams::default(), &request))
                .await?;
        answer
            .status
            .map(|status| status.token.into())
            .ok_or_else(|| ApiError::Unreachable("it gave no token".to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_used_for_four_fifths_of_its_life_and_at_most_a_day() {
        for (asked, granted, expected) in
            [(600, 600, 480), (7200, 3600, 2880), (3605, 31_536_000, 2884), (1 << 32, 1 << 32, 86_400)]
        {
            let spec = TokenSpec {
                pod: PodId::default(),
                service_account: String::new(),
                audience: None,
                seconds: asked,
            };
            let claims =
                BASE64_URL_SAFE_NO_PAD.encode(format!(r#"{{"iat":1000,"exp":{}}}"#, 1000_i64 + granted));
            assert_eq!(
                spec.useful_life(Claims::of(format!("h.{claims}.s").as_bytes()).as_ref()).as_secs(),
                expected
            );
        }
    }
}
