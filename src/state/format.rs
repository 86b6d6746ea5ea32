//! Encodes and decodes the files that Flexor keeps on a node. Each is JSON with a format version.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

const VERSION: u64 = 1;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it has format version {0}, and this Flexor knows only {VERSION}")]
    Newer(u64),
    #[error("it is corrupt: {0}")]
    Corrupt(#[from] serde_json::Error),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    record: T,
}

pub fn encode(record: &impl Serialize) -> Result<Vec<u8>, serde_json::Error> {
    serde_json::to_vec_pretty(&Versioned {
        version: VERSION,
        record,
    })
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    #[derive(Deserialize)]
    struct Anything {}
    match serde_json::from_slice::<Versioned<Anything>>(bytes)?.version {
        version if version > VERSION => Err(DecodeError::Newer(version)),
        _ => Ok(serde_json::from_slice::<Versioned<T>>(bytes)?.record),
    }
}
