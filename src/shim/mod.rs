//! Implements the shim, which is this binary when the kubelet calls it as a driver. The shim prints
//! exactly one reply and always exits with 0, because the kubelet logs the call's secrets after any
//! other exit code.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use flexor_api::Problem;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::Api;
use serde_json::{Value, json};

use crate::{
    cluster::{Credentials, call},
    drivers::store::Store,
    host::{disk_set::DiskSet, files, kubelet, mountinfo, namespaces, runner::Runner, unmount},
    protocol::{
        StepError,
        call::{Answer, Call},
        driver::{Driver, Settings},
        flex::FlexExecutable,
        options::Secrets,
        redact::Redactor,
        reports::{
            ShimResult, {self},
        },
        steps,
    },
    state::{
        format::DecodeError,
        layout::Layout,
        shim::{Config, Pin, is_kubelet_option, lock_key},
    },
    support::{Backoff, describe},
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
    reports::send_to_agent(&Layout::without_kubelet(&config.node.state));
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
        runner: Arc::new(runner),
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
    runner: Arc<Runner>,
}

impl KubeletCall<'_> {
    async fn make(&self) -> anyhow::Result<Value> {
        let name = self.options.get(VOLUME_NAME).map_or("", String::as_str);
        let success = json!({"status": "Success", "volumeName": name});
        if let Some(policy_violation) = self.config.rules.policy_violation(&self.options)
            && !self.is_persistent(name).await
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
                self.driver(&self.config.revision, name, Redactor::default())?
                    .call(self.verbatim(None))
                    .await?
            }
        };
        Ok(answer.map_or(
            json!({"status": "Not supported"}),
            |answer| json!({"status": "Success", "volumeName": name, "device": answer.device, "attached": answer.attached == Some(true)}),
        ))
    }

    /// Returns whether the call is for a PersistentVolume. The call does not say whether its volume
    /// is inline, so the shim uses the node's credentials to look for a matching PersistentVolume.
    async fn is_persistent(&self, name: &str) -> bool {
        let credentials = Credentials::Kubeconfig {
            path: self.config.node.kubeconfig.clone(),
            environment: self.runner.environment().clone(),
        };
        let volumes = Api::<PersistentVolume>::all(credentials.client());
        let Some(spec) = call(volumes.get(name))
            .await
            .ok()
            .and_then(|volume| volume.spec)
        else {
            return false;
        };
        let claimant = spec.claim_ref.and_then(|claim| claim.namespace);
        let given: Options = self
            .options
            .clone()
            .into_iter()
            .filter(|(key, _)| !is_kubelet_option(key))
            .collect();
        spec.flex_volume.is_some_and(|flex| {
            flex.driver == self.config.driver.as_str() && flex.options.unwrap_or_default() == given
        }) && self
            .options
            .get("kubernetes.io/pod.namespace")
            .is_none_or(|namespace| claimant.as_ref() == Some(namespace))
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
        let secret = |(key, value): (&String, &String)| {
            Some((
                key.strip_prefix("kubernetes.io/secret/")?.to_owned(),
                BASE64_STANDARD.decode(value).ok()?,
            ))
        };
        let (secrets, mut redactor) = (
            Secrets(self.options.iter().filter_map(secret).collect()),
            Redactor::default(),
        );
        redactor.learn(&secrets);
        let driver = self.driver(revision, given, redactor)?;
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
            _ => driver.call(self.verbatim(None)).await.map_err(Into::into),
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
                        mounts_on: None,
                    },
                    &folder,
                )
                .await
                .is_err()
            {
                return Ok(outcome?);
            }
            Pin::remove(&node.state, &folder)?;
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
        let pinned = pin.and_then(|pin| self.driver(&pin.revision, given, redactor.clone()).ok());
        let driver =
            pinned.map_or_else(|| self.driver(&self.config.revision, given, redactor), Ok)?;
        let disks = DiskSet::mounted_under(&folder, |point| point.starts_with(&folder))?;
        let outcome = match Pin::is_released(state, &folder) {
            true => unmount::force_unmount(&folder)
                .await
                .map_err(StepError::from),
            false => {
                steps::release(
                    &*driver,
                    Call::Verbatim {
                        arguments: &[call, given],
                        mounts_on: None,
                    },
                    &folder,
                )
                .await
            }
        };
        if mountinfo::under(&folder)?.is_empty() {
            self.wait_until_free(&*driver, &disks, call, &folder).await;
        }
        outcome?;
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

    fn verbatim<'a>(&'a self, mounts_on: Option<&'a Path>) -> Call<'a> {
        Call::Verbatim {
            arguments: self.arguments,
            mounts_on,
        }
    }

    fn driver(
        &self,
        revision: &str,
        subject: &str,
        redactor: Redactor,
    ) -> anyhow::Result<Box<dyn Driver>> {
        let Config {
            driver: name,
            capabilities,
            node,
            rules,
            ..
        } = self.config;
        let layout = Layout::without_kubelet(&node.state);
        let stored = Store(layout.drivers()).program(revision, name, &self.runner);
        let (executable, runner) = stored.with_context(|| {
            format!(
                "{name} is missing from {}: see kubectl describe flexnode",
                node.state.display()
            )
        })?;
        let timeout = Duration::from_secs(rules.timeout_seconds.into());
        let lock = layout.call_lock(&lock_key(name, subject));
        Ok(Box::new(FlexExecutable(Settings {
            capabilities: *capabilities,
            verify_mount: rules.verify_mount,
            redactor,
            ..Settings::new(name.clone(), executable, runner, timeout, lock)
        })))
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
