//! Implements the `clusterTrustBundle` source. It produces one file with the certificates of one or
//! more ClusterTrustBundles.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use flexor_api::Selector;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use serde::Deserialize;

use super::{
    error::{PlanError, SourceError},
    interface::{FeedContext, Input, Item, Source},
    parsing::{ParseContext, reject_unknown_fields},
};
use crate::{
    cluster::{
        call, informer,
        pod::{RawJson, UnknownField},
    },
    support::Backoff,
    volumes::feed::{Entries, Feed, Publisher, text_entries},
    volumes::live::{error::ProjectionError, payload::Payload},
    volumes::watches::WatchSink,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TrustBundleProjection {
    name: Option<String>,
    signer_name: Option<String>,
    label_selector: Option<Selector>,
    optional: bool,
    path: String,
    user: Option<u32>,
    #[serde(flatten)]
    other: UnknownField,
}

#[derive(Clone, Debug)]
enum Bundles {
    Named(String),
    /// The bundles of this signer that match the selector. Without a selector, no bundle matches.
    Signed(String, Option<Selector>),
}

struct TrustBundle {
    bundles: Bundles,
    item: Item,
    optional: bool,
}

pub fn parse(json: &RawJson, cx: &ParseContext) -> Result<Box<dyn Source>, PlanError> {
    let TrustBundleProjection {
        name,
        signer_name,
        label_selector,
        optional,
        path,
        user,
        other,
    } = json.parse()?;
    reject_unknown_fields(&other)?;
    let bundles = match name {
        Some(name) => Bundles::Named(name),
        None => Bundles::Signed(signer_name.unwrap_or_default(), label_selector),
    };
    Ok(Box::new(TrustBundle {
        bundles,
        item: cx.credential_item(&path, user)?,
        optional,
    }))
}

impl Source for TrustBundle {
    fn describe(&self) -> String {
        match &self.bundles {
            Bundles::Named(name) => format!("the ClusterTrustBundle {name:?}"),
            Bundles::Signed(signer, _) => {
                format!("a ClusterTrustBundle of the signer {signer:?} that labelSelector matches")
            }
        }
    }

    fn feed(
        &self,
        feeds: &FeedContext,
        adopted: Option<&Payload>,
    ) -> Result<Option<Feed>, ProjectionError> {
        let watch =
            |client, sink: WatchSink| watch_bundles(client, self.bundles.clone(), sink.publisher);
        Ok(Some(feeds.watches.subscribe(
            None,
            format!("ClusterTrustBundles {:?}", self.bundles),
            adopted.is_some(),
            watch,
        )?))
    }

    fn files(&self, input: &Input) -> Result<Payload, SourceError> {
        Ok([input.file(&self.item, certificates(input.entries).into())].into())
    }

    fn item_costs(&self) -> Vec<u64> {
        vec![self.item.cost(0)]
    }

    fn is_optional(&self) -> bool {
        self.optional
    }

    fn staggers_updates(&self) -> bool {
        true
    }
}

/// Returns each certificate once, without comments or headers. The result is sorted, so that the
/// same set of certificates never counts as a change.
fn certificates(bundles: &Entries) -> String {
    let blocks = bundles
        .values()
        .flat_map(|bundle| pem::parse_many(bundle).unwrap_or_default());
    let unique: BTreeSet<Vec<u8>> = blocks.map(pem::Pem::into_contents).collect();
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    unique
        .into_iter()
        .map(|der| pem::encode_config(&pem::Pem::new("CERTIFICATE", der), unix))
        .collect()
}

async fn watch_bundles(client: Client, bundles: Bundles, publisher: Publisher) {
    let (config, selector) = match &bundles {
        Bundles::Named(name) => (informer::named(name), Some(Selector::default())),
        Bundles::Signed(signer, selector) => (
            informer::with_field("spec.signerName", signer),
            selector.clone(),
        ),
    };
    let is_selected = |bundle: &&DynamicObject| {
        selector
            .as_ref()
            .is_some_and(|selector| selector.matches(bundle.labels()))
    };
    let api = bundle_api(client, &publisher).await;
    let mut known = None;
    informer::run(api, config, |change| {
        if let Some(error) = informer::apply(&mut known, change) {
            return publisher.fail(error);
        }
        let selected = || known.iter().flat_map(BTreeMap::values).filter(is_selected);
        let text = |bundle: &DynamicObject| {
            bundle.data["spec"]["trustBundle"]
                .as_str()
                .unwrap_or_default()
                .to_owned()
        };
        let entries = text_entries(selected().map(|bundle| (bundle.name_any(), text(bundle))));
        let version = selected()
            .filter_map(DynamicObject::resource_version)
            .collect();
        publisher.set(Some(entries).filter(|entries| !entries.is_empty()), version);
    })
    .await;
}

/// Returns a client for the newest version of ClusterTrustBundle that the API server serves.
async fn bundle_api(client: Client, publisher: &Publisher) -> Api<DynamicObject> {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
    loop {
        for (version, is_last) in [("v1", false), ("v1beta1", true)] {
            let kind = GroupVersionKind::gvk("certificates.k8s.io", version, "ClusterTrustBundle");
            let api = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::from_gvk(&kind));
            match call(api.list_metadata(&ListParams::default().limit(1))).await {
                Ok(_) => return api,
                Err(error) if is_last => publisher.fail(error),
                Err(_) => {}
            }
        }
        backoff.wait().await;
    }
}
