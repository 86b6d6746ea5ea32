//! Finds what each mounted claim takes by itself. `statfs` describes a whole filesystem, of which a folder is only a part.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_api::{Amount, PROVISIONED_BY_ANNOTATION, Problem, hostname_of, show_bytes};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::ResourceExt;
use rustix::time::{ClockId, clock_gettime};
use tokio::time::{sleep, timeout};

use crate::{
    host::{
        HostError,
        disk::{self, quota},
        folder_size::Walk,
        mount::{self, Usage, health, mountinfo},
        off_thread, off_thread_within,
    },
    state::volume::{FlexVolume, Kind, Phase, Publication},
    telemetry::metrics,
    volumes::{VolumeError, context::Context, flex::mount::origin, table::row::MountRow},
};

/// All walks together get this part of a core. What they have not used lets small folders be measured at once.
const CPU_SHARE: f64 = 0.007;
const SAVED_CPU: f64 = 0.1;
/// A step holds its volume's lock.
const STEP: Duration = Duration::from_millis(10);
/// A volume is measured again after this many times the work that it took, within the two periods.
const REST_PER_WORK: u32 = 1000;
const PERIODS: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(60)];
/// A new pod starts undisturbed.
const FIRST_DELAY: Duration = Duration::from_secs(1);
const LOCK_WAIT: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(10);
const WARNING_PERIOD: Duration = Duration::from_mins(30);

/// What is known of a PersistentVolume's size and use.
#[derive(Clone)]
pub struct Space {
    shape: Shape,
    /// `None` while the PersistentVolume cannot be read.
    pub claim: Option<Claim>,
    /// In bytes, and in inodes.
    pub usage: Option<(Usage, Usage)>,
}

#[derive(Clone)]
pub struct Claim {
    pub class: String,
    reference: ObjectReference,
    bytes: u64,
    is_provisioned: bool,
    is_node_local: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    /// It has a local filesystem or a project quota of its own.
    Whole,
    /// It is a whole share, which is asked only when the kubelet asks.
    WholeShare,
    Folder,
    /// A walk from each node would load the server, so it has no figure.
    PartOfShare,
}

async fn read_claim(cx: &Context, publication: &Publication) -> Option<Claim> {
    let volume = origin::persistent_volume(cx, &publication.name, &publication.volume_id)
        .await
        .ok()?;
    let spec = volume.spec.as_ref()?;
    let size: Amount = spec.capacity.as_ref()?.get("storage")?.0.parse().ok()?;
    Some(Claim {
        class: spec.storage_class_name.clone().unwrap_or_default(),
        reference: spec.claim_ref.clone()?,
        bytes: size.units().try_into().ok()?,
        is_provisioned: volume.annotations().contains_key(PROVISIONED_BY_ANNOTATION),
        is_node_local: hostname_of(spec).is_some(),
    })
}

fn shape_of(target: &Path, volume: &FlexVolume, claim: Option<&Claim>) -> Result<Shape, HostError> {
    let Some(mount) = mountinfo::at(target)? else {
        return Ok(Shape::WholeShare);
    };
    let is_top = mount.root == Path::new("/");
    let attaches = (volume.driver.pinned.as_ref()).is_some_and(|own| own.capabilities.attach);
    if health::is_on_disk(&mount)
        || ["tmpfs", "overlay", "zfs", "f2fs", "bcachefs"].contains(&&*mount.fs_type)
    {
        let has_quota = || mount.has_fs_option("prjquota") && quota::project_of(target).is_some();
        return Ok(if is_top || has_quota() {
            Shape::Whole
        } else {
            Shape::Folder
        });
    }
    // NFS shows each subfolder as a top one. `subDir` is what most drivers call it.
    let is_part = !is_top
        || claim.is_some_and(|own| own.is_provisioned)
        || volume.spec.options.contains_key("subDir");
    Ok(if is_part && !attaches {
        Shape::PartOfShare
    } else {
        Shape::WholeShare
    })
}

/// Returns what the volume's row has, and fills that in first if it must.
async fn space_of(
    cx: &Context,
    publication: &Publication,
    volume: &FlexVolume,
) -> Result<Space, HostError> {
    let known = cx
        .table
        .with_mount(&publication.target, |row| row.space.clone());
    if let Some(known) = known.as_deref().filter(|own| own.claim.is_some()) {
        return Ok(known.clone());
    }
    let (claim, volume) = (read_claim(cx, publication).await, volume.clone());
    let find = move |target: &Path| {
        Ok(Space {
            shape: shape_of(target, &volume, claim.as_ref())?,
            claim,
            usage: known.and_then(|own| own.usage),
        })
    };
    let space = off_thread_within(TIMEOUT, &publication.target, find).await?;
    store(cx, &publication.volume_id, &space);
    Ok(space)
}

/// A volume never shrinks, and its PersistentVolume shows a growth only some time after it.
fn store(cx: &Context, volume_id: &str, space: &Space) {
    cx.table.with_rows(|_, row: &mut MountRow| {
        row.publication().filter(|own| own.volume_id == volume_id)?;
        let old = row.space.replace(space.clone().into())?.claim?;
        let new = row.space.as_mut()?.claim.as_mut()?;
        new.bytes = new.bytes.max(old.bytes);
        None::<()>
    });
}

pub fn note_growth(cx: &Context, volume_id: &str, bytes: i64) {
    cx.table.with_rows(|_, row: &mut MountRow| {
        row.publication().filter(|own| own.volume_id == volume_id)?;
        let claim = row.space.as_mut()?.claim.as_mut()?;
        claim.bytes = claim.bytes.max(bytes.try_into().ok()?);
        None::<()>
    });
}

/// Returns the figures for the kubelet. This waits for ever on a share that does not answer.
pub async fn for_kubelet(
    cx: &Context,
    publication: Publication,
    volume: FlexVolume,
) -> Result<Option<(Usage, Usage)>, VolumeError> {
    let (pinned, target) = (volume.driver.pinned.as_ref(), publication.target.clone());
    let is_offered = pinned.is_some_and(|own| own.capabilities.supports_metrics);
    if volume.is_block {
        let size = is_offered.then(|| off_thread(move || disk::size(&target)));
        let total = futures::future::OptionFuture::from(size)
            .await
            .transpose()?;
        return Ok(total.map(|total| {
            (
                Usage {
                    total,
                    ..Usage::default()
                },
                Usage::default(),
            )
        }));
    }
    let space = match volume.is_inline {
        true => None,
        false => Some(space_of(cx, &publication, &volume).await?),
    };
    if space.as_ref().is_some_and(|own| own.shape == Shape::Folder) {
        let measured = || {
            cx.table
                .with_mount(&target, |row| row.space.as_ref()?.usage)
        };
        let first = async {
            while measured().is_none() {
                sleep(STEP * 10).await
            }
        };
        let _ = timeout(FIRST_DELAY * 3, first).await;
        return Ok(measured());
    } else if !is_offered {
        return Ok(None);
    }
    let usage = off_thread(move || mount::usage(&target)).await?;
    let Some(space) = space else {
        return Ok(Some(usage));
    };
    // A server may limit a subfolder, and then shows that limit as its size.
    let is_limited = (space.claim.as_ref())
        .is_some_and(|own| usage.0.total.abs_diff(own.bytes) <= own.bytes / 10);
    let usage = Some(usage).filter(|_| space.shape != Shape::PartOfShare || is_limited);
    store(cx, &publication.volume_id, &Space { usage, ..space });
    Ok(usage)
}

/// The measuring of one volume.
#[derive(Default)]
struct Meter {
    walk: Walk,
    /// The CPU time of the walk so far.
    work: Duration,
    due: Option<Instant>,
    warned: Option<Instant>,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .unwrap_or_default()
}

impl Meter {
    /// Takes one step, and returns the CPU time of that.
    async fn step(
        &mut self,
        cx: &Context,
        publication: &Publication,
        volume: &FlexVolume,
    ) -> Result<Duration, HostError> {
        self.due = Some(Instant::now() + PERIODS[0]);
        let mut space = space_of(cx, publication, volume).await?;
        let (shape, mut walk) = (space.shape, std::mem::take(&mut self.walk));
        if matches!(shape, Shape::WholeShare | Shape::PartOfShare) {
            return Ok(Duration::ZERO);
        }
        let Ok(lock) = timeout(LOCK_WAIT, cx.locks.take(&publication.volume_id)).await else {
            self.walk = walk;
            return Ok(Duration::ZERO);
        };
        let step = move |target: &Path| {
            let has_ended = mount::state(target)?.is_mount()
                && (shape == Shape::Whole || walk.step(target, STEP)?);
            Ok((
                has_ended.then(|| mount::usage(target)).transpose()?,
                walk,
                cpu_time(),
            ))
        };
        let (whole, walk, work) = off_thread_within(TIMEOUT, &publication.target, step).await?;
        drop(lock);
        self.work += work;
        let Some((disk, inodes)) = whole else {
            (self.walk, self.due) = (walk, None);
            return Ok(work);
        };
        self.due = Some(
            Instant::now()
                + (std::mem::take(&mut self.work) * REST_PER_WORK).clamp(PERIODS[0], PERIODS[1]),
        );
        space.usage = Some((disk, inodes));
        if shape == Shape::Folder {
            self.warn_if_too_large(cx, publication, &mut space, walk.bytes)
                .await;
            let total = space.claim.as_ref().map_or(disk.total, |own| own.bytes);
            let available = total.saturating_sub(walk.bytes).min(disk.available);
            let files = Usage {
                total: walk.files + inodes.available,
                used: walk.files,
                ..inodes
            };
            space.usage = Some((
                Usage {
                    total,
                    available,
                    used: walk.bytes,
                },
                files,
            ));
        }
        store(cx, &publication.volume_id, &space);
        Ok(work)
    }

    async fn warn_if_too_large(
        &mut self,
        cx: &Context,
        publication: &Publication,
        space: &mut Space,
        used: u64,
    ) {
        let is_over = |claim: &&Claim| claim.is_node_local && used > claim.bytes;
        if space.claim.as_ref().filter(is_over).is_none() {
            self.warned = None;
        } else if self
            .warned
            .is_none_or(|time| time.elapsed() > WARNING_PERIOD)
        {
            // The claim may have grown since it was read.
            space.claim = read_claim(cx, publication).await;
            if let Some(claim) = space.claim.as_ref().filter(is_over) {
                let message = format!(
                    "The claim holds {}, and its size is {}. Nothing limits this folder, so it can fill the disk of {}: delete \
                     some files, or raise the request",
                    show_bytes(used),
                    show_bytes(claim.bytes),
                    cx.node
                );
                cx.events.warning(
                    claim.reference.clone(),
                    Problem::new("VolumeOverSize", message),
                );
                self.warned = Some(Instant::now());
            }
        }
    }
}

/// The PersistentVolumes that are mounted as filesystems, by their IDs.
fn mounted(cx: &Context) -> BTreeMap<String, (Publication, FlexVolume)> {
    let is_wanted = |own: &Publication| {
        own.phase == Phase::Ready
            && !crate::volumes::flex::is_for_copier(cx, own)
            && matches!(&own.kind, Kind::Flex(volume) if !volume.is_inline && !volume.is_block)
    };
    let entry = |own: Publication| match own.kind.clone() {
        Kind::Flex(volume) if mount::state(&own.target).is_ok_and(mount::State::is_mount) => {
            Some((own.volume_id.clone(), (own, *volume)))
        }
        _ => None,
    };
    cx.table
        .find(is_wanted)
        .into_iter()
        .filter_map(entry)
        .collect()
}

/// The volumes take their steps in turns, so one with very many files delays no other's figure.
pub async fn keep_measuring(cx: Arc<Context>) {
    export_metrics(&cx);
    let (mut meters, mut credit, mut credited) =
        (BTreeMap::<String, Meter>::new(), SAVED_CPU, Instant::now());
    loop {
        let (volumes, published) = (mounted(&cx), cx.published.notified());
        meters.retain(|id, _| volumes.contains_key(id));
        // The volumes that are due at about the same time share one wake-up.
        let soon = Instant::now() + FIRST_DELAY;
        for (id, (publication, volume)) in &volumes {
            let meter = meters.entry(id.clone()).or_default();
            if meter.due.is_some_and(|due| due > soon) {
                continue;
            }
            let work = meter.step(&cx, publication, volume).await;
            let work =
                work.inspect_err(|error| tracing::debug!(%error, "a volume cannot be measured"));
            let earned = std::mem::replace(&mut credited, Instant::now())
                .elapsed()
                .as_secs_f64()
                * CPU_SHARE;
            credit = (credit + earned).min(SAVED_CPU) - work.unwrap_or_default().as_secs_f64();
            if credit < 0.0 {
                sleep(Duration::from_secs_f64(-credit / CPU_SHARE)).await;
            }
        }
        if let Some(due) =
            (meters.values().map(|own| own.due).min()).unwrap_or(Some(soon + PERIODS[1]))
        {
            tokio::select! {
                () = tokio::time::sleep_until(due.into()) => {}
                () = published => sleep(FIRST_DELAY).await,
            }
        }
    }
}

fn export_metrics(cx: &Arc<Context>) {
    let export = |name, help, read: fn(Usage) -> u64| {
        let table = Arc::downgrade(&cx.table);
        metrics::gauge(name, help, move || {
            let series = |_: &Path, row: &mut MountRow| {
                Some((
                    row.publication()?.name.clone(),
                    read(row.space.as_ref()?.usage?.0),
                ))
            };
            let by_volume =
                BTreeMap::from_iter(table.upgrade().map_or(vec![], |own| own.with_rows(series)));
            (by_volume
                .into_iter()
                .map(|(volume, bytes)| (vec![("volume", volume)], bytes)))
            .collect()
        });
    };
    export("claim_size_bytes", "The size of a mounted claim", |own| {
        own.total
    });
    export("claim_used_bytes", "How much of that is in use", |own| {
        own.used
    });
}
