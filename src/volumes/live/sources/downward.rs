//! Implements the `downwardAPI` source, whose files hold the pod's own metadata and resources.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1;
use kube::{Api, api::ObjectMeta};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    error::{PlanError, SourceError},
    field_ref::{DownwardItem, Field},
    interface::{FeedContext, Input, Item, Source},
    parsing::{ParseContext, reject_unknown_fields},
};
use crate::{
    cluster::{
        informer::Watchable,
        pod::{RawJson, UnknownField},
    },
    volumes::feed::{Entries, Feed, text_entries},
    volumes::watches::WatchSink,
    volumes::{
        budget::PER_ENTRY,
        live::{error::ProjectionError, payload::Payload},
    },
};

/// A `downwardAPI` volume, or a `downwardAPI` source of a projected volume.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DownwardVolume {
    items: Vec<DownwardItem>,
    // These two fields are read into `Defaults`, for the whole volume.
    #[serde(rename = "defaultMode")]
    _default_mode: IgnoredAny,
    #[serde(rename = "defaultUser")]
    _default_user: IgnoredAny,
    #[serde(flatten)]
    other: UnknownField,
}

struct Downward {
    fields: Vec<(Field, Item)>,
    /// True if an item asks for a limit that the container does not set. The node's allocatable
    /// amount is used in its place.
    needs_node: bool,
}

pub fn parse(json: &RawJson, cx: &ParseContext) -> Result<Box<dyn Source>, PlanError> {
    let DownwardVolume { items, other, .. } = json.parse()?;
    reject_unknown_fields(&other)?;
    let mut fields = vec![];
    for item in &items {
        reject_unknown_fields(&item.other)?;
        fields.push((
            Field::new(item, cx.pod)?,
            cx.file_item(&item.path, item.mode, item.user)?,
        ));
    }
    let needs_node = fields.iter().any(|(field, _)| field.needs_node(cx.pod));
    Ok(Box::new(Downward { fields, needs_node }))
}

impl Source for Downward {
    fn describe(&self) -> String {
        if self.needs_node {
            "this node's Node object"
        } else {
            "the pod"
        }
        .to_owned()
    }

    fn feed(
        &self,
        feeds: &FeedContext,
        adopted: Option<&Payload>,
    ) -> Result<Option<Feed>, ProjectionError> {
        let watch = |client, sink: WatchSink| {
            sink.watch_one(Api::all(client), feeds.node.clone(), allocatable)
        };
        Ok(self
            .needs_node
            .then(|| {
                feeds
                    .watches
                    .subscribe(None, self.describe(), adopted.is_some(), watch)
            })
            .transpose()?)
    }

    fn files(&self, input: &Input) -> Result<Payload, SourceError> {
        // Check the size after each item, because each of a thousand items may be a copy of all the
        // pod's annotations.
        let (mut files, mut room) = (Payload::new(), input.size_cap);
        for (field, item) in &self.fields {
            let value = field.value(input.pod, input.entries);
            room = room
                .checked_sub(value.len() as u64)
                .ok_or(SourceError::DownwardTooLarge)?;
            files.extend([input.file(item, value.into())]);
        }
        Ok(files)
    }

    fn item_costs(&self) -> Vec<u64> {
        self.fields
            .iter()
            .map(|(_, item)| item.cost(PER_ENTRY as usize))
            .collect()
    }
}

#[derive(Clone, Debug, Default, Deserialize, kube::Resource)]
#[resource(inherit = v1::Node)]
#[serde(default)]
struct Node {
    metadata: ObjectMeta,
    status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    allocatable: BTreeMap<String, String>,
}

impl Watchable for Node {}

fn allocatable(node: Node) -> Entries {
    text_entries(node.status.allocatable)
}
