//! This binary, when the kubelet calls it as a driver. It gives exactly one reply, and always exits with 0:
//! after any other code the kubelet logs the call's secrets.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::Api;
use serde_json::{Value, json};

use crate::{
    api::Problem,
    cluster::{Credentials, call},
    flex::{
        FlexError,
        driver::{Answer, Caller, Driver},
        options::Secrets,
        redact::Redactor,
        reports::{self, Verdict},
        shim::{Config, Pin, is_kubelets, lock_key},
        store::Store,
    },
    host::{disk_set::DiskSet, files, kubelet, mountinfo, namespaces, runner::Runner, unmount},
    support::{Backoff, describe, versioned::DecodeError},
    volume::layout::Layout,
};

const VOLUME_NAME: &str = "kubernetes.io/pvOrVolumeName";

type Options = BTreeMap<String, String>;

pub fn run(config: Result<Config, DecodeError>, arguments: &[String]) -> ExitCode {
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let reply =
        config.context("cannot read the shim's settings").and_then(|config| answer(&config, &arguments));
    println!("{}", reply.unwrap_or_else(|error| json!({"status": "Failure", "message": describe(&*error)})));
    ExitCode::SUCCESS
}

fn answer(config: &Config, arguments: &[&str]) -> anyhow::Result<Value> {
    match arguments {
        [] => bail!("this is Flexor's shim for {}, for the kubelet to call", config.driver),
        // At once: the kubelet holds up every volume on the node while it waits for this.
        ["init", ..] => return Ok(json!({"status": "Success", "capabilities": config.capabilities})),
        _ => {}
    }
    namespaces::enter_host(config.node.host_pid).context("the kubelet must share the host's processes")?;
    reports::send_to_agent(&config.node.state);
    let runner =
        Runner::isolated(kubelet::environment_of(std::process::id().cast_signed()), config.node.isolation)?;
    // A folder or a device is never a JSON object.
    let options: Options =
        arguments.iter().find_map(|argument| serde_json::from_str(argument).ok()).unwrap_or_default();
    let call = Call { config, arguments, options, runner: Arc::new(runner) };
    let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(call.make());
    if let [call @ ("mount" | "mountdevice" | "unmount" | "unmountdevice"), given, ..] = arguments {
        let error = outcome.as_ref().err().map(|error| Problem::new("", describe(&**error)).message);
        let (driver, call) = (config.driver.clone(), (*call).to_owned());
        reports::verdict(Verdict { driver, call, folder: canonical(given), error });
    }
    outcome
}

struct Call<'a> {
    config: &'a Config,
    arguments: &'a [&'a str],
    options: Options,
    runner: Arc<Runner>,
}

impl Call<'_> {
    async fn make(&self) -> anyhow::Result<Value> {
        let name = self.options.get(VOLUME_NAME).map_or("", String::as_str);
        let success = json!({"status": "Success", "volumeName": name});
        if let Some(objection) = self.config.rules.objection(&self.options)
            && !self.is_persistent(name).await
        {
            // A failure here would make a restarted kubelet unmount the volume under a pod that runs.
            return if self.arguments[0] == "getvolumename" { Ok(success) } else { bail!(objection) };
        }
        let answer = match self.arguments {
            [call @ ("unmount" | "unmountdevice"), given] => {
                return self.unmount(call, given).await.map(|()| success);
            }
            [call @ ("mount" | "mountdevice"), given, ..] => self.mount(call, given).await?,
            _ => self.caller(&self.config.revision, name, Redactor::default())?.call(self.arguments).await?,
        };
        Ok(answer.map_or(json!({"status": "Not supported"}), |answer| {
            json!({"status": "Success", "volumeName": name, "device": answer.reply.device, "attached": answer.reply.attached == Some(true)})
        }))
    }

    /// A call does not say whether its volume is inline. It is not if the node has such a PersistentVolume.
    async fn is_persistent(&self, name: &str) -> bool {
        let credentials = Credentials::Kubeconfig {
            path: self.config.node.kubeconfig.clone(),
            environment: self.runner.environment().clone(),
        };
        let volumes = Api::<PersistentVolume>::all(credentials.client());
        let Some(spec) = call(volumes.get(name)).await.ok().and_then(|volume| volume.spec) else {
            return false;
        };
        let claimant = spec.claim_ref.and_then(|claim| claim.namespace);
        let given: Options = self.options.clone().into_iter().filter(|(key, _)| !is_kubelets(key)).collect();
        spec.flex_volume.is_some_and(|flex| {
            flex.driver == self.config.driver.as_str() && flex.options.unwrap_or_default() == given
        }) && self
            .options
            .get("kubernetes.io/pod.namespace")
            .is_none_or(|namespace| claimant.as_ref() == Some(namespace))
    }

    async fn mount(&self, call: &str, given: &str) -> anyhow::Result<Option<Answer>> {
        let (Config { driver, revision, node, .. }, folder) = (self.config, canonical(given));
        let secret = |(key, value): (&String, &String)| {
            Some((key.strip_prefix("kubernetes.io/secret/")?.to_owned(), BASE64_STANDARD.decode(value).ok()?))
        };
        let (secrets, mut redactor) =
            (Secrets(self.options.iter().filter_map(secret).collect()), Redactor::default());
        redactor.learn(&secrets);
        let caller = self.caller(revision, given, redactor)?;
        // Files from before a reboot are not this call's to undo.
        let was_occupied = files::is_occupied(&folder)?;
        Pin {
            folder: folder.clone(),
            driver: driver.clone(),
            revision: revision.clone(),
            saw_secrets: !secrets.0.is_empty(),
        }
        .save(&node.state)?;
        let answer = match call {
            "mount" => caller.call_mount(self.arguments, &folder).await,
            _ => caller.call(self.arguments).await.map_err(Into::into),
        };
        let outcome = match answer {
            // Passed on, this would stop the kubelet from ever calling mount again, and with it the policy.
            Ok(None) if call == "mount" => {
                let kubelet = Layout {
                    state: Path::new(given).ancestors().nth(5).unwrap_or(&folder).to_owned(),
                    kubelet_root: PathBuf::new(),
                };
                let device_folder = kubelet.device_folder(driver, &files::name_of(&folder), None);
                caller
                    .bind_device_folder(Some(&device_folder), &folder)
                    .await
                    .map(|()| Some(Answer::default()))
            }
            outcome => outcome,
        };
        if outcome.is_err() && !was_occupied {
            // The kubelet's retry would take whatever is mounted there for a success.
            if (files::is_occupied(&folder)? || outcome.as_ref().is_err_and(FlexError::is_false_success))
                && caller.release_as(&format!("un{call}"), &folder, given).await.is_err()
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
            Redactor::blind()
        } else {
            Redactor::default()
        };
        let pinned = pin.and_then(|pin| self.caller(&pin.revision, given, redactor.clone()).ok());
        let caller = pinned.map_or_else(|| self.caller(&self.config.revision, given, redactor), Ok)?;
        let disks = DiskSet::mounted_under(&folder, |point| point.starts_with(&folder))?;
        let outcome = match Pin::is_released(state, &folder) {
            true => unmount::by_force(&folder).await.map_err(FlexError::from),
            false => caller.release_as(call, &folder, given).await,
        };
        if mountinfo::under(&folder)?.is_empty() {
            self.wait_until_free(&caller, &disks, call, &folder).await;
        }
        outcome?;
        Ok(Pin::remove(state, &folder)?)
    }

    /// The kubelet does not repeat `unmountdevice` once nothing is mounted, and goes on to the detach. So an
    /// error would not hold the disk, and the call has to last for as long as the disk is in use.
    async fn wait_until_free(&self, caller: &Caller, disks: &DiskSet, call: &str, folder: &Path) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
        loop {
            let reason = match caller.holder_of(disks, folder).await {
                Ok(None) => return,
                Ok(Some(in_use)) => describe(&in_use),
                Err(error) => describe(&error),
            };
            let (driver, call, folder) = (self.config.driver.clone(), call.to_owned(), folder.to_owned());
            reports::verdict(Verdict { driver, call, folder, error: Some(Problem::new("", reason).message) });
            backoff.wait().await;
        }
    }

    fn caller(&self, revision: &str, subject: &str, redactor: Redactor) -> anyhow::Result<Caller> {
        let Config { driver, capabilities, node, rules, .. } = self.config;
        let stored = Store(node.state.join("drivers")).program(revision, driver, &self.runner);
        let (executable, runner) = stored.with_context(|| {
            format!("{driver} is missing from {}: see kubectl describe flexnode", node.state.display())
        })?;
        let lock = Layout { state: node.state.clone(), kubelet_root: PathBuf::new() }
            .call_lock(&lock_key(driver, subject));
        let timeout = Duration::from_secs(rules.timeout_seconds.into());
        let driver = Driver {
            name: driver.clone(),
            executable,
            capabilities: *capabilities,
            timeout,
            verify_mount: rules.verify_mount,
            runner,
            observer: None,
        };
        Ok(Caller { driver, lock, redactor, namespace: String::new() })
    }
}

/// As the mount table shows it, without looking into a mount that may be dead.
fn canonical(given: &str) -> PathBuf {
    let path = Path::new(given);
    path.parent()
        .and_then(|parent| Some(parent.canonicalize().ok()?.join(path.file_name()?)))
        .unwrap_or_else(|| path.to_owned())
}
