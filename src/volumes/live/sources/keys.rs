//! Implements a source that has one file for each key of an object. Secrets and ConfigMaps both use
//! it.

use kube::Api;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    error::{PlanError, SourceError},
    interface::{FeedContext, Input, Item, Source},
    parsing::{ParseContext, reject_unknown_fields},
};
use crate::{
    cluster::{
        informer::Watchable,
        pod::{RawJson, UnknownField},
    },
    volumes::feed::{Entries, Feed},
    volumes::live::{error::ProjectionError, path::FilePath, payload::Payload},
    volumes::watches::WatchSink,
};

/// A `secret` or a `configMap`, either as a volume or as a source of a projected volume.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct KeyedVolume {
    #[serde(alias = "secretName")]
    name: String,
    items: Vec<KeyItem>,
    optional: bool,
    // These two fields are read into `Defaults`, for the whole volume.
    #[serde(rename = "defaultMode")]
    _default_mode: IgnoredAny,
    #[serde(rename = "defaultUser")]
    _default_user: IgnoredAny,
    #[serde(flatten)]
    other: UnknownField,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct KeyItem {
    key: String,
    path: String,
    mode: Option<i32>,
    user: Option<u32>,
    #[serde(flatten)]
    other: UnknownField,
}

/// A kind of object that has keys.
pub trait Keyed: Watchable<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope> {
    const IS_CONFIDENTIAL: bool;

    fn entries(self) -> Entries;
}

struct Keys<K> {
    namespace: String,
    name: String,
    /// The keys that `items` lists. If there are none, every key becomes a file with the mode and
    /// the owner below.
    listed: Vec<(String, Item)>,
    mode: u32,
    owner: u32,
    optional: bool,
    kind: std::marker::PhantomData<fn() -> K>,
}

pub fn parse<K: Keyed>(json: &RawJson, cx: &ParseContext) -> Result<Box<dyn Source>, PlanError> {
    let KeyedVolume {
        name,
        items,
        optional,
        other,
        ..
    } = json.parse()?;
    reject_unknown_fields(&other)?;
    let mut listed = vec![];
    for item in items {
        reject_unknown_fields(&item.other)?;
        listed.push((item.key, cx.file_item(&item.path, item.mode, item.user)?));
    }
    let (namespace, (mode, owner)) = (cx.pod.id().namespace, cx.mode_and_owner(None, None));
    Ok(Box::new(Keys::<K> {
        namespace,
        name,
        listed,
        mode,
        owner,
        optional,
        kind: Default::default(),
    }))
}

impl<K: Keyed> Source for Keys<K> {
    fn describe(&self) -> String {
        format!("the {} {:?}", K::kind(&()), self.name)
    }

    fn object(&self) -> Option<String> {
        Some(format!("{}/{}", K::kind(&()).to_lowercase(), self.name))
    }

    fn feed(
        &self,
        feeds: &FeedContext,
        adopted: Option<&Payload>,
    ) -> Result<Option<Feed>, ProjectionError> {
        let (namespace, name) = (self.namespace.clone(), self.name.clone());
        let watch = move |client, sink: WatchSink| {
            sink.watch_one(Api::<K>::namespaced(client, &namespace), name, K::entries)
        };
        Ok(Some(feeds.watches.subscribe(
            Some(&self.namespace),
            self.describe(),
            adopted.is_some(),
            watch,
        )?))
    }

    fn files(&self, input: &Input) -> Result<Payload, SourceError> {
        let mut files = Payload::new();
        if self.listed.is_empty() {
            for (key, value) in input.entries {
                let item = Item {
                    path: FilePath::new(key)?,
                    mode: self.mode,
                    owner: self.owner,
                };
                files.extend([input.file(&item, value.clone())]);
            }
        }
        for (key, item) in &self.listed {
            match input.entries.get(key) {
                None if !self.optional => {
                    return Err(SourceError::KeyMissing {
                        object: self.describe(),
                        key: key.clone(),
                    });
                }
                value => files.extend(value.map(|value| input.file(item, value.clone()))),
            }
        }
        Ok(files)
    }

    fn item_costs(&self) -> Vec<u64> {
        self.listed
            .iter()
            .map(|(key, item)| item.cost(key.len()))
            .collect()
    }

    fn is_optional(&self) -> bool {
        self.optional
    }

    fn staggers_updates(&self) -> bool {
        true
    }

    fn is_confidential(&self) -> bool {
        K::IS_CONFIDENTIAL
    }

    fn shares_content(&self) -> bool {
        true
    }
}
