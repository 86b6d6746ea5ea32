//! Implements [`Driver`] for a FlexDriver's `commands`.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use flexor_api::{Capabilities, Commands, Verb};

use super::{
    output,
    variables::{self, Map},
};
use crate::{
    host::{
        HostError, blocking,
        content::Content,
        disk::block_device::BlockDevice,
        exec::{secret_files, supervisor::End},
        files,
    },
    protocol::{
        call::{Answer, Call, CallError, Fault},
        driver::{Driver, Settings},
        execute::{Execution, describe_end},
        flex::arguments,
        options::{MountContext, Secrets},
    },
    state::{
        mount_files::{MountFiles, Variables},
        volume::VolumeSpec,
    },
    support::redact::Redactor,
};

/// The name of the call that checks the commands' syntax.
pub const SYNTAX_CHECK: &str = "syntax";
/// The arguments are pairs of a verb and its text. The shell names the verb in its error.
const SYNTAX_SCRIPT: &str = r#"while [ $# -gt 0 ]; do sh -n -c -- "$2" "$1"; shift 2; done"#;
/// With this exit code, which is `EX_TEMPFAIL`, `unmount` says that it needs a working daemon to store its data.
const UNSTORED: i32 = 75;
/// With this exit code, `clone` leaves the copy to Flexor.
const DECLINED: i32 = 69;
const DEVICE: &str = "FLEXOR_DEVICE";

type Outcome = Result<Option<Answer>, CallError>;

pub struct ShellCommands(pub Settings);

pub fn with_provisioning(capabilities: Capabilities, commands: &Commands) -> Capabilities {
    Capabilities {
        provision: commands.has(Verb::Provision),
        clone: commands.has(Verb::Clone),
        delete: commands.has(Verb::Delete),
        capacity: commands.has(Verb::Capacity),
        ..capabilities
    }
}

/// What a command is about, which decides the folders and the secrets that it gets.
#[derive(Clone, Copy)]
enum Scope<'a> {
    Node,
    Mount(&'a Path),
    Storage(&'a Secrets),
}

#[async_trait]
impl Driver for ShellCommands {
    fn settings(&self) -> &Settings {
        &self.0
    }

    async fn call(&self, call: Call<'_>) -> Outcome {
        match call {
            Call::Probe => self.probe().await,
            Call::Attach { volume, node } => {
                self.attach(volume, node, self.variables(Verb::Attach, volume, node)?)
                    .await
            }
            Call::WaitForAttach { volume, .. } => self.confirm_attachment(volume).await,
            Call::Detach { volume, node } => self.detach(volume, node).await,
            // `mount` gets the device itself, so Flexor must not format it.
            Call::MountDevice { .. } => Ok(self
                .0
                .program
                .commands
                .has(Verb::Mount)
                .then(Answer::default)),
            Call::Mount {
                volume,
                context,
                folder,
            } => self.mount(volume, context, folder).await,
            Call::Unmount { folder }
            | Call::Verbatim {
                arguments: ["unmount", _],
                folder: Some(folder),
            } => self.unmount(folder).await,
            Call::Verbatim {
                arguments: ["mount", _, json],
                folder: Some(folder),
            } => {
                let (volume, context) = arguments::parse_mount_json(json);
                self.mount(&volume, &context, folder).await
            }
            Call::Refresh {
                volume,
                context,
                folder,
            } => {
                let mut variables = self.variables(Verb::Refresh, volume, &self.0.node)?;
                variables::add_pod(&mut variables, context);
                self.run_for_answer(Verb::Refresh, variables, Scope::Mount(folder))
                    .await
            }
            Call::ExpandVolume { volume, sizes, .. } => self.expand(volume, sizes.new).await,
            Call::Provision {
                volume,
                source,
                secrets,
                mount_has_secret,
            } => {
                self.provision(volume, source, secrets, mount_has_secret)
                    .await
            }
            Call::Delete { volume, secrets } => {
                let variables = self.variables(Verb::Delete, volume, &self.0.node)?;
                self.run_for_answer(Verb::Delete, variables, Scope::Storage(secrets))
                    .await
            }
            Call::Capacity { volume } => self.capacity(volume).await,
            Call::IsAttached { .. }
            | Call::UnmountDevice { .. }
            | Call::ExpandFilesystem { .. }
            | Call::Verbatim { .. } => Ok(None),
        }
    }
}

impl ShellCommands {
    async fn probe(&self) -> Outcome {
        let commands = &self.0.program.commands;
        let pairs = commands
            .0
            .iter()
            .flat_map(|(verb, text)| [verb.as_str(), text]);
        let arguments: Vec<&str> = ["-e", "-c", SYNTAX_SCRIPT, "sh"]
            .into_iter()
            .chain(pairs)
            .collect();
        self.execute(
            Execution::command(SYNTAX_CHECK, &arguments, &self.0),
            &self.0.redactor,
        )
        .await?;
        let probed = self
            .run(Verb::Probe, variables::of_node(&self.0.node), Scope::Node)
            .await?;
        let fs_group = probed.and_then(|(_, written)| output::value(&written, "fsGroup"));
        let attach = commands.has(Verb::Attach);
        let capabilities = Capabilities {
            attach,
            requires_fs_resize: attach,
            supports_metrics: true,
            fs_group: fs_group.as_deref() != Some("false"),
            ..Capabilities::default()
        };
        Ok(Some(Answer {
            capabilities: with_provisioning(capabilities, commands),
            ..Answer::default()
        }))
    }

    /// Returns the device of the volume's attachment. `attach` runs again if that is from another boot,
    /// or if its path now leads to another disk, as after a disk was unplugged or multipath took it.
    async fn confirm_attachment(&self, volume: &VolumeSpec) -> Outcome {
        let node = &self.0.node;
        let mut variables = match self.attachment(Verb::Attach, volume, node)? {
            Some(Variables { variables, disks }) => {
                let answer = self.answer_with(variables.get(DEVICE).map_or("", String::as_str));
                if disks.is_empty() || disks == disks_at(&answer.device) {
                    return Ok(Some(answer));
                }
                variables
            }
            None => self.variables(Verb::Attach, volume, node)?,
        };
        // The volume has been attached here, so a driver must not make new storage in place of its data.
        variables::set(&mut variables, "LAST_NODE", node);
        variables::set(&mut variables, "DEVICE", "");
        self.attach(volume, node, variables).await
    }

    async fn attach(&self, volume: &VolumeSpec, node: &str, mut variables: Map) -> Outcome {
        let Some((_, written)) = self
            .run(Verb::Attach, variables.clone(), Scope::Node)
            .await?
        else {
            return Ok(None);
        };
        let refuse = |message| self.error(Verb::Attach, Fault::Refused(message));
        let pairs =
            output::parse(&written).map_err(|error| refuse(format!("$FLEXOR_OUTPUT {error}")))?;
        let device = pairs.get("device").map_or("", |device| device.trim());
        if !device.starts_with('/') && !self.0.program.commands.has(Verb::Mount) {
            return Err(refuse(
                "it gave no device: have it write a line such as device=/dev/sdb to \"$FLEXOR_OUTPUT\"".to_owned(),
            ));
        }
        variables.insert(DEVICE.to_owned(), device.to_owned());
        let answer = self.answer_with(device);
        let record = Variables {
            variables,
            disks: disks_at(&answer.device),
        };
        record
            .save(&self.attachment_file(volume, node))
            .map_err(self.host_error(Verb::Attach))?;
        Ok(Some(answer))
    }

    async fn detach(&self, volume: &VolumeSpec, node: &str) -> Outcome {
        let record = self.attachment_file(volume, node);
        // With no record, FLEXOR_DEVICE stays empty. A name from another boot or another node may
        // belong to another disk here.
        let variables = match self.attachment(Verb::Detach, volume, node)? {
            Some(attached) => attached.variables,
            None => self.variables(Verb::Detach, volume, node)?,
        };
        let outcome = self
            .run_for_answer(Verb::Detach, variables, Scope::Node)
            .await?;
        files::remove_file(&record).map_err(self.host_error(Verb::Detach))?;
        Ok(outcome)
    }

    pub fn give_secrets(&self, folder: &Path, secrets: &Secrets) -> Result<(), CallError> {
        let files = MountFiles::of(&self.0.layout, folder);
        let write = || {
            files
                .create_folders()
                .and_then(|()| files.write_secrets(&secrets.0))
        };
        blocking(write).map_err(self.host_error(Verb::Mount))
    }

    async fn mount(&self, volume: &VolumeSpec, context: &MountContext, folder: &Path) -> Outcome {
        let commands = &self.0.program.commands;
        if !self.has_per_mount_commands() {
            return Ok(None);
        }
        let mut variables = self.variables(Verb::Mount, volume, &self.0.node)?;
        variables::add_pod(&mut variables, context);
        let (files, record) = (
            MountFiles::of(&self.0.layout, folder),
            Variables {
                variables,
                disks: vec![],
            },
        );
        self.give_secrets(folder, &context.secrets)?;
        if commands.has(Verb::Unmount) {
            blocking(|| record.save(&files.variables())).map_err(self.host_error(Verb::Mount))?;
        }
        let outcome = self
            .run_for_answer(Verb::Mount, record.variables, Scope::Mount(folder))
            .await?;
        blocking(|| files.record_daemon()).map_err(self.host_error(Verb::Mount))?;
        Ok(outcome)
    }

    async fn unmount(&self, folder: &Path) -> Outcome {
        let files = MountFiles::of(&self.0.layout, folder);
        // With no variables, `mount` never ran. The command could then only guess its volume.
        let Some(Variables { variables, .. }) =
            Variables::load(&files.variables()).map_err(self.host_error(Verb::Unmount))?
        else {
            return Ok(None);
        };
        files
            .keep_marker()
            .set(true)
            .map_err(self.host_error(Verb::Unmount))?;
        let outcome = self
            .run_for_answer(Verb::Unmount, variables, Scope::Mount(folder))
            .await?;
        files
            .keep_marker()
            .set(false)
            .map_err(self.host_error(Verb::Unmount))?;
        Ok(outcome)
    }

    async fn expand(&self, volume: &VolumeSpec, bytes: i64) -> Outcome {
        let commands = &self.0.program.commands;
        if !commands.has(Verb::Expand) && !commands.has(Verb::Attach) {
            let message = "the driver has no expand command, so its volumes cannot grow: add one to its FlexDriver, or \
                           lower the claim's request";
            return Err(self.error(Verb::Expand, Fault::Refused(message.to_owned())));
        }
        let mut variables = self.variables(Verb::Expand, volume, &self.0.node)?;
        variables::set(&mut variables, "SIZE", bytes);
        self.run_for_answer(Verb::Expand, variables, Scope::Node)
            .await
    }

    async fn provision(
        &self,
        volume: &VolumeSpec,
        source: Option<&str>,
        secrets: &Secrets,
        mount_has_secret: bool,
    ) -> Outcome {
        let verb = source.map_or(Verb::Provision, |_| Verb::Clone);
        let mut variables = self.variables(verb, volume, &self.0.node)?;
        if let Some(source) = source {
            variables::set(&mut variables, "SOURCE_VOLUME", source);
        }
        variables::set(&mut variables, "MOUNT_HAS_SECRET", mount_has_secret);
        let Some((answer, written)) = self.run(verb, variables, Scope::Storage(secrets)).await?
        else {
            return Ok(None);
        };
        let options = output::parse_options(&written, secrets)
            .map_err(|error| self.error(verb, Fault::Refused(format!("$FLEXOR_OUTPUT {error}"))))?;
        Ok(Some(Answer { options, ..answer }))
    }

    async fn capacity(&self, volume: &VolumeSpec) -> Outcome {
        let mut variables = self.variables(Verb::Capacity, volume, &self.0.node)?;
        variables.retain(|name, _| !name.starts_with("FLEXOR_VOLUME"));
        let Some((answer, written)) = self.run(Verb::Capacity, variables, Scope::Node).await?
        else {
            return Ok(None);
        };
        let options = output::parse(&written).map_err(|error| {
            self.error(
                Verb::Capacity,
                Fault::Refused(format!("$FLEXOR_OUTPUT {error}")),
            )
        })?;
        Ok(Some(Answer { options, ..answer }))
    }

    fn variables(&self, verb: Verb, volume: &VolumeSpec, node: &str) -> Result<Map, CallError> {
        let mut variables = variables::of_volume(volume, self.0.inputs.as_ref(), node)
            .map_err(|fault| self.error(verb, fault))?;
        if matches!(verb, Verb::Mount | Verb::Expand | Verb::Refresh) {
            let attached = self.attachment(verb, volume, node)?;
            variables
                .extend(attached.and_then(|mut attached| attached.variables.remove_entry(DEVICE)));
        }
        Ok(variables)
    }

    fn attachment_file(&self, volume: &VolumeSpec, node: &str) -> PathBuf {
        let name = self
            .0
            .inputs
            .as_ref()
            .map_or(&volume.name, |inputs| &inputs.volume);
        self.0.layout.attachment_file(&self.0.name, name, node)
    }

    /// What `attach` was told and gave, if it has run here in this boot.
    fn attachment(
        &self,
        verb: Verb,
        volume: &VolumeSpec,
        node: &str,
    ) -> Result<Option<Variables>, CallError> {
        Variables::load(&self.attachment_file(volume, node)).map_err(self.host_error(verb))
    }

    /// A command in a root may name an image file as it sees it, but Flexor works with the host's paths.
    fn answer_with(&self, device: &str) -> Answer {
        let on_host = device.strip_prefix(self.0.program.runner.host_prefix());
        let device = on_host
            .filter(|path| path.starts_with('/'))
            .unwrap_or(device);
        Answer {
            device: device.to_owned(),
            ..Answer::default()
        }
    }

    async fn run_for_answer(&self, verb: Verb, variables: Map, scope: Scope<'_>) -> Outcome {
        Ok(self
            .run(verb, variables, scope)
            .await?
            .map(|(answer, _)| answer))
    }

    /// Runs the verb's command, if there is one. Also returns what it wrote to `FLEXOR_OUTPUT`.
    async fn run(
        &self,
        verb: Verb,
        mut variables: Map,
        scope: Scope<'_>,
    ) -> Result<Option<(Answer, Vec<u8>)>, CallError> {
        let Settings {
            layout, program, ..
        } = &self.0;
        let Some(text) = program.commands.get(verb) else {
            return Ok(None);
        };
        let scratch = layout.call_folder(&self.0.lock);
        let (output, own_secrets) = (scratch.join("output"), scratch.join("secrets"));
        let no_secrets = Secrets::default();
        let (folder, secrets) = match scope {
            Scope::Node => (None, &no_secrets),
            Scope::Mount(folder) => (Some(folder), &no_secrets),
            Scope::Storage(secrets) => (None, secrets),
        };
        let mount = folder.map(|folder| (folder, MountFiles::of(layout, folder)));
        let redactor = self.redactor(mount.as_ref().map(|(_, files)| files));
        let prepare = || {
            files::create_folders(&own_secrets, 0o700)?;
            secret_files::write(&own_secrets, &secrets.0)?;
            files::write_new(&output, &b""[..], 0o600)?;
            mount
                .iter()
                .try_for_each(|(_, files)| files.create_folders())
        };
        prepare().map_err(self.host_error(verb))?;
        let mut folders = vec![scratch.clone()];
        variables::set(&mut variables, "HOST", program.runner.host_prefix());
        variables::set(
            &mut variables,
            "KUBELET_ROOT",
            layout.kubelet_root.display(),
        );
        variables::set(&mut variables, "EVICTION", layout.eviction.join(" "));
        variables::set(&mut variables, "OUTPUT", output.display());
        variables::set(&mut variables, "SECRETS", own_secrets.display());
        if let Some((folder, files)) = &mount {
            variables::set(&mut variables, "DIR", folder.display());
            variables::set(&mut variables, "STATE", files.state().display());
            variables::set(&mut variables, "SECRETS", files.secrets().display());
            folders.extend(
                files
                    .folders()
                    .into_iter()
                    .chain(folder.parent().map(Path::to_owned)),
            );
        }
        let arguments = ["-eu", "-c", "--", text, verb.name()];
        let execution = Execution {
            variables,
            folders,
            tool_folder: Some(scratch.join("bin")),
            mounts_on: folder.filter(|_| verb == Verb::Mount),
            ..Execution::command(verb.name(), &arguments, &self.0)
        };
        let answer = self.execute(execution, &redactor).await;
        let written = Content::File(output)
            .start(output::MAX_BYTES as u64 + 1)
            .unwrap_or_default();
        // A call from before the agent's restart may still be using the folder.
        if !answer
            .as_ref()
            .is_err_and(|error| matches!(error.fault, Fault::Overlapped))
        {
            let _ = files::remove_foreign_tree(&scratch);
        }
        let warning = output::value(&written, "warning").map(|text| redactor.head(&text));
        Ok(answer?.map(|answer| (Answer { warning, ..answer }, written)))
    }

    async fn execute(&self, execution: Execution<'_>, redactor: &Redactor) -> Outcome {
        let (timeout, is_unmount) = (execution.timeout, execution.verb == Verb::Unmount.name());
        let is_clone = execution.verb == Verb::Clone.name();
        execution
            .run(&self.0, |outcome| {
                let output =
                    Some(redactor.tail(&outcome.stdout)).filter(|output| !output.is_empty());
                let shown = output.clone().unwrap_or_else(|| "(none)".to_owned());
                let end = describe_end(outcome, timeout, &shown)?;
                match output {
                    _ if outcome.end == End::Exited(0) => Ok(Some(Answer {
                        output: shown,
                        ..Answer::default()
                    })),
                    _ if is_clone && outcome.end == End::Exited(DECLINED) => Ok(None),
                    _ if is_unmount && outcome.end == End::Exited(UNSTORED) => {
                        Err(Fault::Unstored(shown))
                    }
                    Some(output) => Err(Fault::Refused(format!("{output} ({end})"))),
                    None => Err(Fault::Refused(format!("{end}, and no output"))),
                }
            })
            .await
    }

    fn has_per_mount_commands(&self) -> bool {
        [Verb::Mount, Verb::Unmount, Verb::Refresh]
            .into_iter()
            .any(|verb| self.0.program.commands.has(verb))
    }

    /// After a restart the agent does not know the secrets, but a mount still has them in its files.
    fn redactor(&self, mount: Option<&MountFiles>) -> Redactor {
        let mut redactor = Redactor::default();
        match mount.and_then(MountFiles::read_secrets) {
            _ if !self.0.redactor.withholds_all() => return self.0.redactor.clone(),
            Some(secrets) if !secrets.is_empty() => redactor.learn(&secrets),
            _ if self.has_per_mount_commands() => return self.0.redactor.clone(),
            // No command of this driver is ever given a secret.
            _ => {}
        }
        redactor
    }

    fn error(&self, verb: Verb, fault: Fault) -> CallError {
        CallError {
            driver: self.0.name.clone(),
            call: verb.name().to_owned(),
            fault,
        }
    }

    fn host_error(&self, verb: Verb) -> impl Fn(HostError) -> CallError {
        move |error| {
            self.error(
                verb,
                Fault::NotStarted {
                    errno: None,
                    message: error.to_string(),
                },
            )
        }
    }
}

/// An image file is not looked at, because its filesystem may have stalled.
fn disks_at(device: &str) -> Vec<BlockDevice> {
    let disk = device
        .starts_with("/dev/")
        .then(|| BlockDevice::at(device.as_ref()))
        .flatten();
    disk.map_or(vec![], |disk| disk.topmost_devices())
}
