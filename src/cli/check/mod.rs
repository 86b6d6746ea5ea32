//! `flexor check`: a driver's life cycle, for its author, with the agent's own code and no cluster.

mod life_cycle;
mod report;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;

use self::{life_cycle::Rehearsal, report::Report};
use super::Format;
use super::termination;
use crate::{
    api::{Amount, Capabilities, DEFAULT_TIMEOUT_SECONDS, DriverName},
    cluster::pod::PodId,
    flex::{
        driver::{Caller, Driver},
        options::{self, MountContext, Secrets, VolumeSpec},
        redact::Redactor,
    },
    host::{HostError, files, mount, namespaces, process, runner::Runner},
    support::lock,
    volume::layout::Layout,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The driver's executable
    path: PathBuf,
    /// An option of the volume. May be repeated
    #[arg(long = "option", short = 'o', value_name = "KEY=VALUE", value_parser = pair)]
    options: Vec<(String, String)>,
    /// A key of the volume's Secret, with its raw value. May be repeated
    #[arg(long = "secret", short = 's', value_name = "KEY=VALUE")]
    secrets: Vec<String>,
    /// A key of the volume's Secret, with the file that holds its value. May be repeated
    #[arg(long = "secret-file", value_name = "KEY=PATH", value_parser = pair)]
    secret_files: Vec<(String, String)>,
    /// The driver's name [default: from a vendor~name folder around it, else example/<its file name>]
    #[arg(long, value_name = "VENDOR/NAME")]
    driver: Option<DriverName>,
    /// The volume's filesystem type
    #[arg(long, default_value = "", hide_default_value = true, value_name = "TYPE")]
    fs_type: String,
    /// The pod's fsGroup
    #[arg(long, value_name = "GID")]
    fs_group: Option<u32>,
    /// Ask for a read-only volume
    #[arg(long)]
    read_only: bool,
    /// Accept a mount call that mounts nothing, as verifyMount: false does
    #[arg(long)]
    no_verify_mount: bool,
    /// Also grow the mounted volume from one size to another, such as 1Gi:2Gi
    #[arg(long, value_name = "OLD:NEW", value_parser = sizes)]
    grow: Option<(i64, i64)>,
    /// How long each call may run
    #[arg(long, visible_alias = "timeout", default_value_t = DEFAULT_TIMEOUT_SECONDS, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout_seconds: u32,
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    output: Format,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let split = text.split_once('=').filter(|(key, _)| !key.is_empty());
    split.map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write KEY=VALUE")
}

fn sizes(text: &str) -> Result<(i64, i64), &'static str> {
    let sizes =
        text.split_once(':').and_then(|(old, new)| Amount::parse_size(old).zip(Amount::parse_size(new)));
    sizes.filter(|(old, new)| old < new).ok_or("write the present size and a larger one, such as 1Gi:2Gi")
}

impl Arguments {
    fn secrets(&self) -> anyhow::Result<Secrets> {
        let mut secrets = BTreeMap::new();
        // Not parsed by clap, whose error would repeat the value.
        for secret in &self.secrets {
            let (key, value) =
                pair(secret).map_err(|remedy| anyhow::anyhow!("a --secret has no key: {remedy}"))?;
            secrets.insert(key, value.into_bytes());
        }
        for (key, file) in &self.secret_files {
            secrets.insert(
                key.clone(),
                std::fs::read(file).with_context(|| format!("cannot read the --secret-file {file}"))?,
            );
        }
        Ok(Secrets(secrets))
    }

    fn driver_name(&self, executable: &Path) -> anyhow::Result<DriverName> {
        let around = executable.parent().map(files::name_of).filter(|folder| folder.contains('~'));
        let guessed = around
            .and_then(|folder| DriverName::of_folder(&folder))
            .or_else(|| format!("example/{}", files::name_of(executable)).parse().ok());
        self.driver
            .clone()
            .or(guessed)
            .context("the file's name makes no driver name: pass --driver VENDOR/NAME")
    }
}

/// Binds an executable copy over the file, in this namespace alone. The driver keeps its path and its neighbours.
fn make_executable(driver: &Path, content: &[u8], scratch: &Path) -> Result<(), HostError> {
    let copy = scratch.join("driver");
    files::write_new(&copy, content, 0o755)?;
    mount::bind(&copy, driver)?;
    files::remove_file(&copy)
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    // Not resolved, since a driver may choose what to do by the name that it is called by.
    let executable = std::path::absolute(&arguments.path)?;
    let content = std::fs::read(&executable)
        .with_context(|| format!("cannot read the driver {}", executable.display()))?;
    let (name, secrets) = (arguments.driver_name(&executable)?, arguments.secrets()?);
    let mut options = arguments.options.iter().cloned().collect();
    let assume_blank = options::take_assume_blank(&mut options)?;
    options::check_keys(&options).context("an --option is not allowed")?;
    namespaces::isolate_mounts()?;
    // Daemons that the driver leaves then stay within reach.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let root = std::env::temp_dir().canonicalize()?.join(format!("flexor-check-{:016x}", fastrand::u64(..)));
    std::fs::create_dir(&root).with_context(|| format!("cannot create {}", root.display()))?;
    // In /tmp it is then as deep as /var/lib/kubelet, for drivers that count their path's parts from the left.
    let layout = Layout { state: root.join("state"), kubelet_root: PathBuf::new() };
    files::create_folders(&layout.state, 0o750)?;

    let mut redactor = Redactor::for_author();
    redactor.learn(&secrets);
    let report = Arc::new(Mutex::new(Report::new(&name, redactor.clone(), arguments.output == Format::Text)));
    if rustix::fs::access(&executable, rustix::fs::Access::EXEC_OK).is_err() && !mount::is_noexec(&executable)
    {
        make_executable(&executable, &content, &root)?;
        lock(&report)
            .note("the file is not executable. Flexor makes a driver executable when it installs it");
    }
    let observed = report.clone();
    let environment = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let driver = Driver {
        name,
        executable,
        capabilities: Capabilities::default(),
        timeout: Duration::from_secs(arguments.timeout_seconds.into()),
        verify_mount: !arguments.no_verify_mount,
        runner: Arc::new(Runner::unisolated(environment.collect())),
        observer: Some(Arc::new(move |arguments, outcome, took| {
            lock(&observed).call(arguments, outcome, took)
        })),
    };
    let pod = PodId {
        namespace: "default".into(),
        name: "flexor-check".into(),
        uid: format!("{:08x}-0000-4000-8000-000000000000", fastrand::u32(..)),
    };
    let mut rehearsal = Rehearsal {
        assume_blank,
        caller: Caller { driver, lock: layout.state.join("lock"), redactor, namespace: String::new() },
        volume: VolumeSpec {
            name: "flexor-check".into(),
            namespace: Some(pod.namespace.clone()),
            fs_type: arguments.fs_type,
            read_only: arguments.read_only,
            options,
        },
        context: MountContext {
            pod,
            service_account: "default".into(),
            fs_group: arguments.fs_group,
            secrets,
        },
        grow: arguments.grow,
        layout,
        report: report.clone(),
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::select! {
            () = termination()? => lock(&report).fault("interrupted: what the driver attached may still be attached"),
            () = rehearsal.run(&content) => {}
            outcome = process::reap_orphans() => outcome?,
        }
        anyhow::Ok(())
    })?;
    rehearsal.clear_away(&root);
    let report = lock(&report);
    report.finish()?;
    Ok(if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
