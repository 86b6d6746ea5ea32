//! Implements the `secret` source.

use k8s_openapi::api::core::v1::Secret;

use super::{
    error::PlanError,
    interface::Source,
    keys::{self, Keyed},
    parsing::ParseContext,
};
use crate::{
    cluster::pod::RawJson,
    volumes::feed::{Entries, binary_entries},
};

pub fn parse(json: &RawJson, cx: &ParseContext) -> Result<Box<dyn Source>, PlanError> {
    keys::parse::<Secret>(json, cx)
}

impl Keyed for Secret {
    const IS_CONFIDENTIAL: bool = true;

    fn entries(self) -> Entries {
        binary_entries(self.data)
    }
}
