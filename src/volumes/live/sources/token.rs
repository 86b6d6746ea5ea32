//! Implements the `serviceAccountToken` source. The token is bound to the pod, and is renewed
//! before it expires.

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

use super::{
    error::{PlanError, SourceError},
    interface::{FeedContext, Input, Item, Source},
    parsing::{ParseContext, reject_unknown_fields},
};
use crate::{
    cluster::{
        ApiError, call,
        pod::{PodId, RawJson, UnknownField},
    },
    support::Backoff,
    volumes::feed::{Entries, Feed},
    volumes::live::{error::ProjectionError, payload::Payload},
};

const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(24 * 3600);

const DEFAULT_SECONDS: i64 = 3600;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TokenProjection {
    audience: Option<String>,
    expiration_seconds: Option<i64>,
    path: String,
    user: Option<u32>,
    #[serde(flatten)]
    other: UnknownField,
}

struct Token {
    spec: TokenSpec,
    item: Item,
}

pub fn parse(json: &RawJson, cx: &ParseContext) -> Result<Box<dyn Source>, PlanError> {
    let TokenProjection {
        audience,
        expiration_seconds,
        path,
        user,
        other,
    } = json.parse()?;
    reject_unknown_fields(&other)?;
    let spec = TokenSpec {
        pod: cx.pod.id(),
        service_account: cx.pod.spec.service_account_name.clone(),
        audience: audience.filter(|audience| !audience.is_empty()),
        seconds: expiration_seconds.unwrap_or(DEFAULT_SECONDS),
    };
    Ok(Box::new(Token {
        spec,
        item: cx.credential_item(&path, user)?,
    }))
}

impl Source for Token {
    fn describe(&self) -> String {
        format!(
            "a token for the ServiceAccount {:?}",
            self.spec.service_account
        )
    }

    fn feed(
        &self,
        feeds: &FeedContext,
        adopted: Option<&Payload>,
    ) -> Result<Option<Feed>, ProjectionError> {
        let token = adopted.and_then(|files| Some(files.get(&self.item.path)?.content.clone()));
        Ok(Some(self.spec.clone().feed(
            feeds.token_client.clone().ok_or(PlanError::NoTokens)?,
            token,
        )))
    }

    fn files(&self, input: &Input) -> Result<Payload, SourceError> {
        Ok(input
            .entries
            .values()
            .map(|token| input.file(&self.item, token.clone()))
            .collect())
    }

    fn item_costs(&self) -> Vec<u64> {
        vec![
            self.item
                .cost(self.spec.audience.as_ref().map_or(0, String::len)),
        ]
    }

    fn is_confidential(&self) -> bool {
        true
    }
}

#[derive(Clone)]
struct TokenSpec {
    pub pod: PodId,
    pub service_account: String,
    /// `None` means the API server's own audience.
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
            &BASE64_URL_SAFE_NO_PAD
                .decode(token.split(|byte| *byte == b'.').nth(1)?)
                .ok()?,
        )
        .ok()
    }
}

impl TokenSpec {
    /// `adopted` is the token that the volume already holds. It is kept until its renewal is due.
    pub fn feed(self, client: Client, adopted: Option<Bytes>) -> Feed {
        Feed::spawn(async move |publisher| {
            let publish =
                |token| publisher.set(Some(Entries::from([(String::new(), token)])), String::new());
            if let Some((claims, token)) =
                adopted.and_then(|token| Some((Claims::of(&token)?, token)))
            {
                publish(token);
                let age = Timestamp::now()
                    .as_second()
                    .saturating_sub(claims.iat)
                    .try_into()
                    .unwrap_or(0);
                tokio::time::sleep(
                    self.renewal_interval(Some(&claims))
                        .saturating_sub(Duration::from_secs(age)),
                )
                .await;
            }
            let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(10));
            loop {
                match self.mint(client.clone()).await {
                    Ok(token) => {
                        let life = self.renewal_interval(Claims::of(&token).as_ref());
                        publish(token);
                        backoff.reset();
                        // Add jitter, so that pods that started together do not renew together.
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

    /// Returns how long to use a token before renewing it. The API server may shorten a token's
    /// lifetime, or extend it beyond what a client should rely on.
    fn renewal_interval(&self, claims: Option<&Claims>) -> Duration {
        let granted = claims.map_or(self.seconds, |claims| {
            claims.exp.saturating_sub(claims.iat).min(self.seconds)
        });
        Duration::from_secs(granted.max(10).cast_unsigned())
            .mul_f64(0.8)
            .min(MAX_RENEWAL_INTERVAL)
    }

    async fn mint(&self, client: Client) -> Result<Bytes, ApiError> {
        let PodId {
            namespace,
            name,
            uid,
        } = self.pod.clone();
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
            TokenRequest {
                spec,
                ..Default::default()
            },
        );
        let answer = call(accounts.create_token_request(
            &self.service_account,
            &PostParams::default(),
            &request,
        ))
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
        for (asked, granted, expected) in [
            (600, 600, 480),
            (7200, 3600, 2880),
            (3605, 31_536_000, 2884),
            (1 << 32, 1 << 32, 86_400),
        ] {
            let spec = TokenSpec {
                pod: PodId::default(),
                service_account: String::new(),
                audience: None,
                seconds: asked,
            };
            let claims = BASE64_URL_SAFE_NO_PAD
                .encode(format!(r#"{{"iat":1000,"exp":{}}}"#, 1000_i64 + granted));
            assert_eq!(
                spec.renewal_interval(Claims::of(format!("h.{claims}.s").as_bytes()).as_ref())
                    .as_secs(),
                expected
            );
        }
    }
}
