//! Keeps a mount's `FLEXOR_SECRETS` current, and runs the driver's `refresh` after a change and on a schedule.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::Path,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use flexor_api::{Problem, SecretName, Verb};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use tokio::sync::watch;

use super::{folders::pod_folder, origin};
use crate::{
    host::mount,
    protocol::{call::Call, options::Secrets},
    state::{
        mount_files::MountFiles,
        volume::{DriverUse, FlexVolume, Kind, Phase, Publication},
    },
    support::{Backoff, Task, describe, sleep_until},
    volumes::{
        VolumeError,
        context::Context,
        feed::{Cause, Content, Entries, Feed, Followed, binary_entries},
        flex::calls::{charge_secret_files, open_driver, remember_secrets, warn_pod},
        request::{MAX_ARGUMENT_BYTES, RequestError},
        table::row::Staleness,
    },
};

const RETRY_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// A Secret that is edited all the time must not keep its volume's driver running all the time.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
/// A watch often fails for a moment, as when an API server restarts.
const FAILURE_REPORT_DELAY: Duration = Duration::from_secs(10);

/// Starts the task of each volume that was mounted before this agent.
pub async fn resume_refreshing(cx: Arc<Context>) {
    for publication in cx.table.find(|found: &Publication| {
        found.phase != Phase::Making && matches!(found.kind, Kind::Flex(_))
    }) {
        let _lock = cx.locks.take(&publication.volume_id).await;
        start(&cx, &publication.target, true);
    }
}

/// Starts the volume's task, if it has none and its commands need one. The caller holds the volume's lock.
pub fn start(cx: &Arc<Context>, target: &Path, is_resumed: bool) {
    let Some(publication) = cx.table.get::<Publication>(target) else {
        return;
    };
    let Kind::Flex(volume) = publication.kind.clone() else {
        return;
    };
    if volume.command_inputs().is_none() || cx.table.with_mount(target, |row| row.updater.is_some())
    {
        return;
    }
    let files = MountFiles::of(&cx.layout, &pod_folder(cx, &publication, &volume));
    let has_refresh = (volume.driver.pinned.as_ref())
        .is_some_and(|pinned| cx.catalogue.has_command(pinned, Verb::Refresh));
    // After a reboot there are no files, until the kubelet publishes the volume again.
    let Some(secrets) = files
        .read_secrets()
        .filter(|_| has_refresh || volume.driver.saw_secrets)
    else {
        return;
    };
    // A daemon may go on printing these values, which an agent that has restarted knows only from the files.
    remember_secrets(cx, &publication, &Secrets(secrets));
    let mount = Mount {
        cx: cx.clone(),
        publication,
        volume: *volume,
        files,
        has_refresh,
        changes: watch::Sender::new(()),
        version_of_files: AtomicU64::default(),
        followed: OnceLock::new(),
    };
    let task = Task::spawn(async move {
        match has_refresh {
            true => {
                _ = tokio::join!(
                    mount.follow_secret(is_resumed),
                    mount.keep_refreshing(is_resumed)
                )
            }
            false => mount.follow_secret(is_resumed).await,
        }
    });
    cx.table.with_mount(target, |row| row.updater = Some(task));
}

/// Ends the volume's task. The caller holds the volume's lock, so no `refresh` is running.
pub async fn stop(cx: &Context, target: &Path) {
    if let Some(task) = cx.table.with_mount(target, |row| row.updater.take()) {
        task.stop().await;
    }
    cx.table
        .with_mount(target, |row| row.staleness = Staleness::default());
}

struct Mount {
    cx: Arc<Context>,
    publication: Publication,
    volume: FlexVolume,
    files: MountFiles,
    /// Marked after each change to the files.
    changes: watch::Sender<()>,
    has_refresh: bool,
    version_of_files: AtomicU64,
    /// Tells `kubectl flexor wait` which version of the Secret the driver has taken.
    followed: OnceLock<Arc<Followed>>,
}

impl Mount {
    fn note_version(&self) {
        let is_taken = !self.has_refresh || !self.files.refresh_marker().is_set();
        if let Some(followed) = self.followed.get().filter(|_| is_taken) {
            let version = self.version_of_files.load(Ordering::Relaxed);
            followed.written.store(version, Ordering::Relaxed);
        }
    }

    /// Sends the pod an event when the problem is new, and clears the mark when there is none.
    fn report(&self, mark: fn(&mut Staleness) -> &mut Option<Problem>, problem: Option<Problem>) {
        let (table, Publication { target, pod, .. }) = (&self.cx.table, &self.publication);
        let last = table.with_mount(target, |row| {
            std::mem::replace(mark(&mut row.staleness), problem.clone())
        });
        if let Some(problem) = problem.filter(|new| Some(new) != last.as_ref()) {
            table.warn(target, pod, problem);
        }
    }

    fn report_secret(&self, reason: &str, cause: Option<String>) {
        let name = &self.publication.name;
        let problem = |cause| {
            Problem::new(
                reason,
                format!("The volume {name:?} keeps its last secrets: {cause}"),
            )
        };
        self.report(|marks| &mut marks.secret, cause.map(problem));
    }

    async fn subscribe(&self, is_resumed: bool) -> Result<Option<(SecretName, Feed)>, VolumeError> {
        let Some(secret) = origin::secret_name(&self.cx, &self.publication, &self.volume).await?
        else {
            return Ok(None);
        };
        let SecretName { namespace, name } = secret.clone();
        // The memory is the tenant's, even if a PersistentVolume names a Secret of another namespace.
        let (tenant, key) = (
            &self.publication.pod.namespace,
            format!("{namespace}/{name}"),
        );
        let feed =
            self.cx
                .secret_watches
                .subscribe(Some(tenant), key, is_resumed, |client, sink| {
                    let api = Api::<Secret>::namespaced(client, &namespace);
                    sink.watch_one(api, name, |secret| binary_entries(secret.data))
                })?;
        Ok(Some((secret, feed)))
    }

    async fn follow_secret(&self, is_resumed: bool) {
        let mut backoff = Backoff::new(RETRY_DELAYS[0], RETRY_DELAYS[1]);
        let (secret, mut feed) = loop {
            match self.subscribe(is_resumed).await {
                Ok(Some(found)) => break found,
                Ok(None) => return self.report_secret("", None),
                Err(error) => self.report_secret("SourceUnreadable", Some(describe(&error))),
            }
            backoff.wait().await;
        };
        let followed = self.followed.get_or_init(|| {
            Arc::new(Followed {
                object: format!("secret/{}", secret.name),
                known: feed.known.clone(),
                written: AtomicU64::default(),
            })
        });
        (self.cx.table).with_mount(&self.publication.target, |row| {
            row.followed = vec![Arc::downgrade(followed)]
        });
        loop {
            let known = feed.known.borrow_and_update().clone();
            let mut retry = None;
            match (&known.content, known.failure) {
                (_, Some((Cause::Memory(error), _))) => {
                    self.report_secret("LiveMemoryFull", Some(error.to_string()))
                }
                (_, Some((Cause::Unreadable(cause), since))) => {
                    match since.elapsed() < FAILURE_REPORT_DELAY {
                        true => retry = Some(since + FAILURE_REPORT_DELAY),
                        false => self.report_secret(
                            "SourceUnreadable",
                            Some(format!("the Secret cannot be read: {cause}")),
                        ),
                    }
                }
                (Content::Unknown, None) => {}
                (Content::Missing, None) => {
                    self.report_secret(
                        "SourceMissing",
                        Some(format!("the Secret {:?} was not found", secret.name)),
                    );
                }
                (Content::Present(entries), None) => {
                    let error = self.write(entries).err();
                    if error.is_none() {
                        self.version_of_files
                            .store(known.last_seen, Ordering::Relaxed);
                        self.note_version();
                    }
                    self.tell_healer(entries);
                    retry = error
                        .is_some()
                        .then(|| Instant::now() + backoff.next_delay());
                    self.report_secret("ContentRefused", error.map(|error| describe(&error)));
                }
            }
            drop(known.content);
            tokio::select! {
                Ok(()) = feed.known.changed() => {}
                () = sleep_until(retry) => {}
            }
        }
    }

    /// The files cannot show whether the Secret was edited, since a failing `mount` may change them too.
    fn tell_healer(&self, entries: &Entries) {
        let (table, target) = (&self.cx.table, &self.publication.target);
        let healer = table.with_mount(target, |row| row.secret_hash.clone());
        if let Some(healer) = healer.filter(|healer| !healer.is_closed()) {
            let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(entries);
            healer.send_if_modified(|last| last.replace(hash) != Some(hash));
        }
    }

    /// This does not wait for the volume's lock, so that a slow call cannot delay the files.
    fn write(&self, entries: &Entries) -> Result<(), VolumeError> {
        if entries.values().map(|value| value.len()).sum::<usize>() > MAX_ARGUMENT_BYTES {
            return Err(RequestError::TooLarge.into());
        }
        let secrets = Secrets(
            entries
                .iter()
                .map(|(key, value)| (key.clone(), value.to_vec()))
                .collect(),
        );
        if self.files.read_secrets().as_ref() == Some(&secrets.0) {
            return Ok(());
        }
        charge_secret_files(&self.cx, &self.publication, &secrets)?;
        remember_secrets(&self.cx, &self.publication, &secrets);
        self.files.refresh_marker().set(true)?;
        self.files.write_secrets(&secrets.0)?;
        self.changes.send_replace(());
        Ok(())
    }

    async fn keep_refreshing(&self, is_resumed: bool) {
        let seconds = self
            .volume
            .command_inputs()
            .and_then(|inputs| inputs.refresh_seconds);
        let period = seconds.map(|seconds| Duration::from_secs(seconds.into()));
        let after = |delay| Instant::now() + delay;
        // The last run is unknown after a restart. A random start also keeps a node's volumes apart.
        let share = if is_resumed { fastrand::f64() } else { 1.0 };
        let mut due = match self.files.refresh_marker().is_set() {
            true => Some(Instant::now()),
            false => period.map(|period| after(period.mul_f64(share))),
        };
        let (mut changes, mut backoff) = (
            self.changes.subscribe(),
            Backoff::new(RETRY_DELAYS[0], RETRY_DELAYS[1]),
        );
        loop {
            tokio::select! {
                _ = changes.changed() => backoff.reset(),
                () = sleep_until(due) => {}
            }
            let error = self.refresh(&mut changes).await.err();
            due = match error {
                Some(_) => Some(after(
                    backoff.next_delay().min(period.unwrap_or(Duration::MAX)),
                )),
                None => {
                    backoff.reset();
                    period.map(after)
                }
            };
            let name = &self.publication.name;
            let problem = |error| {
                let message = format!(
                    "The volume {name:?} stays as it is, and is refreshed again later: {}",
                    describe(&error)
                );
                Problem::new("RefreshFailed", message)
            };
            self.report(|marks| &mut marks.refresh, error.map(problem));
            tokio::time::sleep(SHORTEST_PAUSE).await;
        }
    }

    /// This also runs while an `unmount` keeps failing, since that may be waiting for new credentials.
    async fn refresh(&self, changes: &mut watch::Receiver<()>) -> Result<(), VolumeError> {
        let Self {
            cx,
            publication,
            volume,
            ..
        } = self;
        let Publication {
            volume_id, target, ..
        } = publication;
        let _lock = cx.locks.take(volume_id).await;
        let used = DriverUse {
            inputs: volume.command_inputs().cloned(),
            ..volume.driver.clone()
        };
        let driver = open_driver(cx, &used, &volume.spec, volume_id, Some(target)).await?;
        let folder = &pod_folder(cx, publication, volume);
        if driver.settings().verify_mount && !mount::exists_under(folder)? {
            return Err(VolumeError::NotMounted);
        }
        changes.mark_unchanged();
        let context = &origin::mount_context(cx, publication, volume).await?;
        let answer = driver
            .call(Call::Refresh {
                volume: &volume.spec,
                context,
                folder,
            })
            .await?;
        warn_pod(cx, publication, answer.and_then(|answer| answer.warning));
        if !changes.has_changed().unwrap_or_default() {
            self.files.refresh_marker().set(false)?;
            self.note_version();
        }
        Ok(())
    }
}
