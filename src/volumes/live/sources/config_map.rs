//! Implements the `configMap` source.

use k8s_openapi::api::core::v1::ConfigMap;

use super::{
    error::PlanError,
    interface::Source,
    keys::{self, Keyed},
    parsing::ParseContext,
};
use crate::{
    cluster::pod::RawJson,
    volumes::feed::{Entries, binary_entries, text_entries},
};

pub fn parse(json: &RawJson, cx: &ParseContext) -> Result<Box<dyn Source>, PlanError> {
    keys::parse::<ConfigMap>(json, cx)
}

impl Keyed for ConfigMap {
    const IS_CONFIDENTIAL: bool = false;

    fn entries(self) -> Entries {
        binary_entries(self.binary_data)
            .into_iter()
            .chain(text_entries(self.data.unwrap_or_default()))
            .collect()
    }
}
