//! Lists the kinds of source that a live volume can have. To add one, write a file with a `parse`
//! function and a type that implements [`Source`], and list it in `kinds!` below.

mod error;
mod field_ref;
mod interface;
mod keys;
mod parsing;

use self::parsing::{Defaults, ParseContext, reject_unknown_fields};
pub use self::{
    error::{PlanError, SourceError},
    interface::{FeedContext, Input, Source},
};
use crate::cluster::pod::{Pod, RawJson, Volume};

type Parse = fn(&RawJson, &ParseContext) -> Result<Box<dyn Source>, PlanError>;

/// Declares each module, and registers its `parse` function under the field name that a projected
/// volume uses for that kind of source.
macro_rules! kinds {
    ($($field:literal => $module:ident,)*) => {
        $(mod $module;)*
        const KINDS: &[(&str, Parse)] = &[$(($field, $module::parse)),*];
    };
}

kinds! {
    "clusterTrustBundle" => trust_bundle,
    "configMap" => config_map,
    "downwardAPI" => downward,
    "secret" => secret,
    "serviceAccountToken" => token,
}

/// The sources of a projected volume, or the one source of a secret, configMap or downwardAPI
/// volume.
pub fn of_volume(
    pod: &Pod,
    volume: &Volume,
    attribute_user: Option<u32>,
) -> Result<Vec<Box<dyn Source>>, PlanError> {
    let (sources, defaults) = match volume {
        Volume {
            projected: Some(all),
            ..
        } => {
            reject_unknown_fields(&all.other)?;
            let sources = all
                .sources
                .iter()
                .flatten()
                .flat_map(|projection| &projection.sources_by_kind)
                .map(|(kind, json)| (kind.as_str(), json));
            (
                sources.collect(),
                Defaults {
                    default_mode: all.default_mode,
                    default_user: all.default_user,
                },
            )
        }
        Volume {
            secret: Some(json), ..
        } => (vec![("secret", json)], json.parse()?),
        Volume {
            config_map: Some(json),
            ..
        } => (vec![("configMap", json)], json.parse()?),
        Volume {
            downward_api: Some(json),
            ..
        } => (vec![("downwardAPI", json)], json.parse()?),
        Volume {
            name,
            other,
            persistent_volume_claim,
            ..
        } => {
            let known = if persistent_volume_claim.is_some() {
                "persistentVolumeClaim"
            } else {
                "csi"
            };
            return Err(PlanError::WrongKind {
                name: name.clone(),
                kind: other.0.clone().unwrap_or(known.into()),
            });
        }
    };
    let cx = ParseContext::new(pod, defaults, attribute_user);
    let parse =
        |(kind, json): (&str, &RawJson)| match KINDS.iter().find(|(field, _)| *field == kind) {
            Some((_, parse)) => parse(json, &cx),
            None => Err(PlanError::UnsupportedSource(kind.to_owned())),
        };
    sources.into_iter().map(parse).collect()
}
