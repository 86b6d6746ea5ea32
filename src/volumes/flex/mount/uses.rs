//! Keeps this node's FlexUses equal to its table. That also mends what a crash, an outage or a restore of etcd leaves.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use flexor_api::{FlexUse, FlexUseSpec, NODE_LABEL, node_label};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams},
};
use tokio::{sync::watch, time::timeout};

use crate::{
    cluster::{ApiError, call, informer},
    state::volume::{Announcement, Kind, Phase, Publication},
    support::Backoff,
    volumes::context::Context,
};

/// A mount that hangs keeps its volume's lock, and must not hold up the other volumes' records.
const LOCK_WAIT: Duration = Duration::from_millis(200);
/// The changes of a burst share one pass.
const PAUSE: Duration = Duration::from_millis(50);

type Records = Option<BTreeMap<String, FlexUse>>;

fn api(cx: &Context) -> Api<FlexUse> {
    Api::all(cx.catalogue.client.clone())
}

pub async fn create(cx: &Context, record: FlexUseSpec) -> Result<(), ApiError> {
    match call(api(cx).create(&PostParams::default(), &record.into())).await {
        Err(error) if error.code() != Some(409) => Err(error),
        _ => Ok(()),
    }
}

/// The records that this node should have, by handle.
fn wanted(cx: &Context) -> BTreeMap<String, FlexUseSpec> {
    let needs_record = |own: &Publication| match &own.kind {
        Kind::Flex(volume) => match volume.unattached {
            Some(Announcement::BeforeMount) => true,
            Some(Announcement::OnceMounted) => own.phase == Phase::Ready,
            Some(Announcement::Never) | None => false,
        },
        Kind::Live(_) => false,
    };
    let entry = |own: Publication| {
        let record = FlexUseSpec {
            node: cx.node.clone(),
            volume: own.name,
            handle: own.volume_id,
        };
        (record.handle.clone(), record)
    };
    cx.table.find(needs_record).into_iter().map(entry).collect()
}

pub async fn keep_uses_recorded(cx: Arc<Context>) {
    let (sender, mut records) = watch::channel::<Records>(None);
    let own = informer::all().labels(&format!("{NODE_LABEL}={}", node_label(&cx.node)));
    let follow = informer::run(api(&cx), own, |change| {
        sender.send_modify(|records| {
            if let Some(error) = informer::apply(records, change) {
                tracing::warn!(%error, "cannot read this node's FlexUses");
            }
        })
    });
    let mend = async {
        let mut backoff = Backoff::new(LOCK_WAIT, Duration::from_secs(15));
        loop {
            let known = records.borrow_and_update().clone();
            let is_done = match known {
                Some(known) => mend_all(&cx, known).await,
                None => true,
            };
            if is_done {
                backoff.reset();
            }
            tokio::time::sleep(PAUSE).await;
            tokio::select! {
                _ = records.changed() => {}
                () = cx.uses_changed.notified() => {}
                () = backoff.wait(), if !is_done => {}
            }
        }
    };
    tokio::join!(follow, mend);
}

/// Returns whether nothing is left to do.
async fn mend_all(cx: &Context, known: BTreeMap<String, FlexUse>) -> bool {
    // Another node may have given its record this node's label.
    let own = known.values().filter(|own| own.spec.node == cx.node);
    let names = BTreeMap::from_iter(own.map(|own| (own.spec.handle.clone(), own.name_any())));
    let needed = BTreeSet::from_iter(wanted(cx).into_keys());
    let present = BTreeSet::from_iter(names.keys().cloned());
    let mend = async |handle: &String| {
        let Ok(_lock) = timeout(LOCK_WAIT, cx.locks.take(handle)).await else {
            return false;
        };
        let outcome = match (wanted(cx).remove(handle), names.get(handle)) {
            (Some(record), None) => create(cx, record).await,
            (None, Some(name)) => {
                (call(api(cx).delete_opt(name, &DeleteParams::default())).await).map(drop)
            }
            _ => Ok(()),
        };
        (outcome.inspect_err(|error| tracing::warn!(%error, "cannot write a FlexUse"))).is_ok()
    };
    let mut all = vec![];
    for handle in needed.symmetric_difference(&present) {
        all.push(mend(handle));
    }
    !futures::future::join_all(all).await.contains(&false)
}
