//! Provides an HTTP client that uses the host's proxies and certificate authorities. Downloads have
//! a size limit and are checked against their hash.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Seek, Write},
    path::Path,
    time::Duration,
};

use k8s_openapi::jiff::{Timestamp, fmt::rfc2822};
use reqwest::{NoProxy, Proxy, RequestBuilder, Response, StatusCode, Url, header};
use sha2::{Digest, Sha256};

use super::{FetchError, tls};
use crate::{host::During, support::describe};

pub struct Web(reqwest::Client);

impl Web {
    /// The process's own proxy settings take precedence over those in `environment`.
    pub fn new(
        environment: &BTreeMap<String, String>,
        ca_bundle: Option<&str>,
    ) -> Result<Self, FetchError> {
        let variable = |name: &str| {
            let names = [name.to_owned(), name.to_lowercase()];
            let own = names.iter().filter_map(|name| std::env::var(name).ok());
            own.chain(
                names
                    .iter()
                    .filter_map(|name| environment.get(name).cloned()),
            )
            .find(|value| !value.is_empty())
        };
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .tls_backend_preconfigured(tls::config(ca_bundle)?);
        for (name, proxy) in [
            ("HTTPS_PROXY", Proxy::https as fn(String) -> _),
            ("HTTP_PROXY", Proxy::http),
        ] {
            // The parser's error would quote the address, which may hold a password.
            if let Some(proxy) = variable(name)
                .map(proxy)
                .transpose()
                .map_err(|_| FetchError::Invalid(format!("{name} is not a URL")))?
            {
                builder =
                    builder.proxy(proxy.no_proxy(
                        variable("NO_PROXY").and_then(|hosts| NoProxy::from_string(&hosts)),
                    ));
            }
        }
        let builder = builder
            .connect_timeout(Duration::from_secs(15))
            .read_timeout(Duration::from_secs(60))
            .timeout(Duration::from_secs(3600));
        let client = builder
            .user_agent(concat!("flexor/", env!("CARGO_PKG_VERSION")))
            .build();
        client.map(Self).map_err(|error| {
            FetchError::Invalid(format!("cannot set up TLS: {}", describe(&error)))
        })
    }

    pub(super) fn get(&self, url: &str) -> RequestBuilder {
        self.0.get(url)
    }

    pub(super) async fn send(&self, request: RequestBuilder) -> Result<Response, FetchError> {
        request.send().await.map_err(unreachable)
    }
}

/// Formats the URL without its user info and query, because either may hold a credential.
fn redacted_url(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

fn unreachable(error: reqwest::Error) -> FetchError {
    FetchError::Unreachable {
        url: error
            .url()
            .map_or_else(|| "the source".to_owned(), redacted_url),
        cause: describe(&error.without_url()),
    }
}

pub fn check_status(response: Response) -> Result<Response, FetchError> {
    let url = redacted_url(response.url());
    let retry_after = response
        .headers()
        .get(header::RETRY_AFTER)
        .and_then(|value| parse_retry_after(value.to_str().ok()?, Timestamp::now()));
    Err(match response.status() {
        StatusCode::OK => return Ok(response),
        StatusCode::NOT_FOUND => FetchError::NotFound { url },
        status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => FetchError::Refused {
            url,
            status: status.as_u16(),
        },
        status if status == StatusCode::TOO_MANY_REQUESTS || retry_after.is_some() => {
            FetchError::Throttled {
                url,
                status: status.as_u16(),
                retry_after,
            }
        }
        status => FetchError::Unreachable {
            url,
            cause: format!("the server answered {status}"),
        },
    })
}

/// Parses a `Retry-After` header, which is a number of seconds or a date.
fn parse_retry_after(header: &str, now: Timestamp) -> Option<Duration> {
    let until_date = || {
        rfc2822::DateTimeParser::new()
            .parse_timestamp(header)
            .ok()?
            .duration_since(now)
            .try_into()
            .ok()
    };
    header
        .trim()
        .parse()
        .ok()
        .map(Duration::from_secs)
        .or_else(until_date)
}

/// Streams the body to `sink`. If `sha256` is given, in hex, the body must match it.
pub async fn receive(
    mut response: Response,
    sha256: Option<&str>,
    cap: u64,
    mut sink: impl FnMut(&[u8]) -> Result<(), FetchError>,
) -> Result<(), FetchError> {
    let (url, mut hash, mut size) = (redacted_url(response.url()), Sha256::new(), 0);
    let mut announced = response.content_length().unwrap_or(0);
    while announced <= cap {
        let Some(chunk) = response.chunk().await.map_err(unreachable)? else {
            let found = hex::encode(hash.finalize());
            return match sha256 {
                Some(expected) if !expected.eq_ignore_ascii_case(&found) => {
                    Err(FetchError::Checksum {
                        url,
                        found,
                        expected: expected.to_owned(),
                    })
                }
                _ => Ok(()),
            };
        };
        size += chunk.len() as u64;
        announced = announced.max(size);
        hash.update(&chunk);
        sink(&chunk)?;
    }
    Err(FetchError::TooLarge { what: url, cap })
}

/// Saves the body to an unnamed temporary file, which a crash cannot leave behind.
pub async fn save(
    response: Response,
    sha256: &str,
    cap: u64,
    folder: &Path,
) -> Result<File, FetchError> {
    let mut file = tempfile::tempfile_in(folder).during("create a file in", folder)?;
    receive(response, Some(sha256), cap, |chunk| {
        Ok(file.write_all(chunk).during("write to", folder)?)
    })
    .await?;
    file.rewind().during("read from", folder)?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_read_in_both_of_its_forms() {
        let delays = ["120", "Thu, 01 Jan 1970 00:02:00 GMT", "soon"]
            .map(|text| parse_retry_after(text, Timestamp::UNIX_EPOCH));
        assert_eq!(
            delays,
            [
                Some(Duration::from_secs(120)),
                Some(Duration::from_secs(120)),
                None
            ]
        );
    }
}
