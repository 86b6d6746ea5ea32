//! Implements the shim, which is this binary when the kubelet calls it as a driver. The shim prints
//! exactly one reply and always exits with 0, because the kubelet logs the call's secrets after any
//! other exit code.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, bail};
use flexor_api::{Amount, Problem};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::Api;
use serde_json::{Value, json};

use crate::{
    cluster::{ApiError, Credentials, call},
    drivers::store::Store,
    host::{
        disk::disk_set::DiskSet,
        exec::runner::Runner,
        files, kubelet,
        mount::{self, unmount},
        process::namespaces,
    },
    protocol::{
        StepError,
        call::{Answer, Call},
        driver::{Driver, Settings},
        flex::arguments::parse_mount_json,
        open,
        options::MountContext,
        reports::{self, ShimResult},
        steps::{self, Cleanup},
    },
    state::{
        format::DecodeError,
        layout::Layout,
        mount_files::MountFiles,
        shim::{Config, Pin, is_kubelet_option, lock_key},
        volume::CommandInputs,
    },
    support::{Backoff, describe, redact::Redactor},
};

const VOLUME_NAME: &str = "kubernetes.io/pvOrVolumeName";

type Options = BTreeMap<String, String>;

pub fn run(config: Result<Config, DecodeError>, arguments: &[String]) -> ExitCode {
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let reply = config
        .context("cannot read the shim's settings")
        .and_then(|config| answer(&config, &arguments));
    println!(
        "{}",
        reply.unwrap_or_else(|error| json!({"status": "Failure", "message": describe(&*error)}))
    );
    ExitCode::SUCCESS
}

fn answer(config: &Config, arguments: &[&str]) -> anyhow::Result<Value> {
    match arguments {
        [] => bail!(
            "this is Flexor's shim for {}, for the kubelet to call",
            config.driver
        ),
        // Reply at once, because the kubelet blocks every volume on the node while it waits for
        // `init`.
        ["init", ..] => {
            return Ok(json!({"status": "Success", "capabilities": config.capabilities}));
        }
        _ => {}
    }
    namespaces::enter_host(config.node.host_pid)
        .context("the kubelet must share the host's processes")?;
    let layout = Layout::without_kubelet(&config.node.state);
    // After a reboot the kubelet may call the shim before the agent has started.
    files::ensure_private_tmpfs(&layout.run)?;
    files::create_folders(&layout.locks(), 0o700)?;
    reports::send_to_agent(&layout);
    let runner = Runner::isolated(
        kubelet::environment_of(std::process::id().cast_signed()),
        config.node.isolation,
    )?;
    // The options are the argument that parses as a JSON object. A folder or a device never does.
    let options: Options = arguments
        .iter()
        .find_map(|argument| serde_json::from_str(argument).ok())
        .unwrap_or_default();
    let call = KubeletCall {
        config,
        arguments,
        options,
        runner,
        layout,
    };
    let outcome = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(call.make());
    if let [
        call @ ("mount" | "mountdevice" | "unmount" | "unmountdevice"),
        given,
        ..,
    ] = arguments
    {
        let error = outcome
            .as_ref()
            .err()
            .map(|error| Problem::new("", describe(&**error)).message);
        let (driver, call) = (config.driver.clone(), (*call).to_owned());
        reports::send_result(ShimResult {
            driver,
            call,
            folder: canonical(given),
            error,
        });
    }
    outcome
}

struct KubeletCall<'a> {
    config: &'a Config,
    arguments: &'a [&'a str],
    options: Options,
    runner: Runner,
    layout: Layout,
}

impl KubeletCall<'_> {
    async fn make(&self) -> anyhow::Result<Value> {
        let name = self.options.get(VOLUME_NAME).map_or("", String::as_str);
        let success = json!({"status": "Success", "volumeName": name});
        if let Some(policy_violation) = self.config.rules.policy_violation(&self.options)
            && !matches!(self.persistent_volume(name).await, Ok(Some(_)))
        {
            // If `getvolumename` failed, a restarted kubelet would unmount the volume of a running
            // pod.
            return if self.arguments[0] == "getvolumename" {
                Ok(success)
            } else {
                bail!(policy_violation)
            };
        }
        let answer = match self.arguments {
            [call @ ("unmount" | "unmountdevice"), given] => {
                return self.unmount(call, given).await.map(|()| success);
            }
            [call @ ("mount" | "mountdevice"), given, ..] => self.mount(call, given).await?,
            _ => {
                open(self.settings(&self.config.revision, name, Redactor::default())?)
                    .call(self.verbatim(None))
                    .await?
            }
        };
        Ok(answer.map_or(
            json!({"status": "Not supported"}),
            |answer| json!({"status": "Success", "volumeName": name, "device": answer.device, "attached": answer.attached == Some(true)}),
        ))
    }

    /// Returns what commands are told of the call's PersistentVolume, or `None` for an inline volume.
    /// The call does not say which it is, so the shim uses the node's credentials to look for a match.
    async fn persistent_volume(&self, name: &str) -> Result<Option<CommandInputs>, ApiError> {
        let credentials = Credentials::Kubeconfig {
            path: self.config.node.kubeconfig.clone(),
            environment: self.runner.environment().clone(),
        };
        let volumes = Api::<PersistentVolume>::all(credentials.client());
        let spec = match call(volumes.get(name)).await {
            Ok(volume) => volume.spec.unwrap_or_default(),
            // A node may read only the PersistentVolumes of its own pods.
            Err(error) if matches!(error.code(), Some(403 | 404)) => return Ok(None),
            Err(error) => return Err(error),
        };
        let claim = spec.claim_ref.unwrap_or_default();
        let given: Options = self
            .options
            .clone()
            .into_iter()
            .filter(|(key, _)| !is_kubelet_option(key))
            .collect();
        let is_match = spec.flex_volume.is_some_and(|flex| {
            flex.driver == self.config.driver.as_str() && flex.options.unwrap_or_default() == given
        }) && self
            .options
            .get("kubernetes.io/pod.namespace")
            .is_none_or(|namespace| claim.namespace.as_ref() == Some(namespace));
        let size = spec
            .capacity
            .and_then(|mut capacity| capacity.remove("storage"));
        Ok(is_match.then(|| CommandInputs {
            volume: name.to_owned(),
            claim: claim.name.unwrap_or_default(),
            mount_options: spec.mount_options.unwrap_or_default().join(","),
            bytes: size.and_then(|size| size.0.parse().ok()).map(Amount::units),
            ..CommandInputs::default()
        }))
    }

    async fn mount(&self, call: &str, given: &str) -> anyhow::Result<Option<Answer>> {
        let (
            Config {
                driver: name,
                revision,
                node,
                ..
            },
            folder,
        ) = (self.config, canonical(given));
        let (volume, MountContext { secrets, pod, .. }) =
            parse_mount_json(self.arguments.last().unwrap_or(&""));
        let mut redactor = Redactor::default();
        redactor.learn(&secrets.0);
        let mut settings = self.settings(revision, given, redactor)?;
        if settings.program.commands.are_a_driver() {
            // A guess could give the pod another folder than the one with its data.
            let found = (self.persistent_volume(&volume.name).await)
                .context("cannot tell whether the volume is a PersistentVolume")?;
            settings.inputs =
                Some(found.unwrap_or_else(|| CommandInputs::of_inline(&pod.uid, &volume.name)));
        }
        let (driver, had_state) = (open(settings), self.has_state(&folder));
        // The folder may hold files from before a reboot. A failed call must not clean those up.
        let was_occupied = files::is_occupied(&folder)?;
        Pin {
            folder: folder.clone(),
            driver: name.clone(),
            revision: revision.clone(),
            saw_secrets: !secrets.0.is_empty(),
        }
        .save(&node.state)?;
        let answer = match call {
            "mount" => steps::call_mount(&*driver, self.verbatim(Some(&folder)), &folder).await,
            _ => driver
                .call(self.verbatim(Some(&folder)))
                .await
                .map_err(Into::into),
        };
        let outcome = match answer {
            // The driver does not support `mount`. If the shim passed that reply on, the kubelet
            // would never call `mount` again, and the policy would no longer be checked.
            Ok(None) if call == "mount" => {
                let kubelet =
                    Layout::without_kubelet(Path::new(given).ancestors().nth(5).unwrap_or(&folder));
                let device_folder = kubelet.device_folder(name, &files::name_of(&folder), None);
                steps::bind_device_folder(&*driver, Some(&device_folder), &folder)
                    .await
                    .map(|()| Some(Answer::default()))
            }
            outcome => outcome,
        };
        if outcome.is_err() && !was_occupied {
            // Undo the failed call, because the kubelet's retry would treat anything that is
            // mounted there as a success.
            if (files::is_occupied(&folder)?
                || outcome.as_ref().is_err_and(StepError::is_false_success))
                && steps::release(
                    &*driver,
                    Call::Verbatim {
                        arguments: &[&format!("un{call}"), given],
                        folder: Some(&folder),
                    },
                    &folder,
                )
                .await
                .is_err()
            {
                return Ok(outcome?);
            }
            if had_state {
                // The state is from before a reboot, and waits for the next try. Its pin stays with it.
                MountFiles::of(&self.layout, &folder).write_secrets(&BTreeMap::new())?;
            } else {
                steps::remove_mount_files(&self.layout, &folder, Cleanup::Normal).await?;
                Pin::remove(&node.state, &folder)?;
            }
        }
        Ok(outcome?)
    }

    async fn unmount(&self, call: &str, given: &str) -> anyhow::Result<()> {
        let (state, folder) = (&self.config.node.state, canonical(given));
        let pin = Pin::of(state, &folder);
        let redactor = if pin.as_ref().is_none_or(|pin| pin.saw_secrets) {
            Redactor::withholding_all()
        } else {
            Redactor::default()
        };
        let pinned = pin.and_then(|pin| self.settings(&pin.revision, given, redactor.clone()).ok());
        let driver =
            open(pinned.map_or_else(|| self.settings(&self.config.revision, given, redactor), Ok)?);
        let disks = DiskSet::mounted_under(&folder, |point| point.starts_with(&folder))?;
        let is_released = Pin::is_released(state, &folder);
        let outcome = match is_released {
            true => unmount::force_unmount(&folder)
                .await
                .map_err(StepError::from),
            false => {
                steps::release(
                    &*driver,
                    Call::Verbatim {
                        arguments: &[call, given],
                        folder: Some(&folder),
                    },
                    &folder,
                )
                .await
            }
        };
        if !mount::exists_under(&folder)? {
            self.wait_until_free(&*driver, &disks, call, &folder).await;
        }
        outcome?;
        // A daemon uses its state for as long as any namespace has a copy of its mount.
        if self.has_state(&folder) && !folder.is_symlink() {
            steps::detach_mount_copies(&*driver, &folder).await?;
        }
        let cleanup = if is_released {
            Cleanup::Forced
        } else {
            Cleanup::Normal
        };
        steps::remove_mount_files(&self.layout, &folder, cleanup).await?;
        Ok(Pin::remove(state, &folder)?)
    }

    /// Waits until the disks are no longer in use. Once nothing is mounted, the kubelet does not
    /// retry `unmountdevice`, and continues with the detach. An error would therefore not keep the
    /// disk attached, so the call has to block while the disk is in use.
    async fn wait_until_free(
        &self,
        driver: &dyn Driver,
        disks: &DiskSet,
        call: &str,
        folder: &Path,
    ) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
        loop {
            let reason = match steps::holder_of(driver, disks, folder).await {
                Ok(None) => return,
                Ok(Some(in_use)) => describe(&in_use),
                Err(error) => describe(&error),
            };
            let (driver, call, folder) = (
                self.config.driver.clone(),
                call.to_owned(),
                folder.to_owned(),
            );
            reports::send_result(ShimResult {
                driver,
                call,
                folder,
                error: Some(Problem::new("", reason).message),
            });
            backoff.wait().await;
        }
    }

    fn has_state(&self, folder: &Path) -> bool {
        mount::state(&MountFiles::of(&self.layout, folder).state())
            .is_ok_and(|state| state != mount::State::Missing)
    }

    fn verbatim<'a>(&'a self, folder: Option<&'a Path>) -> Call<'a> {
        Call::Verbatim {
            arguments: self.arguments,
            folder,
        }
    }

    fn settings(
        &self,
        revision: &str,
        subject: &str,
        redactor: Redactor,
    ) -> anyhow::Result<Settings> {
        let Config {
            driver: name,
            capabilities,
            node,
            rules,
            ..
        } = self.config;
        let layout = &self.layout;
        let stored = Store(layout.drivers()).program(revision, name, &self.runner, layout);
        let program = stored.with_context(|| {
            format!(
                "{name} is missing from {}: see kubectl describe flexnode",
                node.state.display()
            )
        })?;
        let timeout = Duration::from_secs(rules.timeout_seconds.into());
        let lock = layout.call_lock(&lock_key(name, subject));
        Ok(Settings {
            capabilities: *capabilities,
            verify_mount: rules.verify_mount,
            redactor,
            ..Settings::new(name.clone(), program, layout, &node.name, timeout, lock)
        })
    }
}

/// Returns the path as the mount table shows it. Only the parent is resolved, because the path
/// itself may be a dead mount.
fn canonical(given: &str) -> PathBuf {
    let path = Path::new(given);
    path.parent()
        .and_then(|parent| Some(parent.canonicalize().ok()?.join(path.file_name()?)))
        .unwrap_or_else(|| path.to_owned())
}
