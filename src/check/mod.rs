//! Implements `flexor check`, with which a driver's author tests the driver through a volume's life
//! cycle. It uses the agent's own code and needs no cluster.

mod life_cycle;
mod manifest;
mod report;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use flexor_api::{Commands, DriverName, Verb};

pub use self::manifest::Manifest;
use self::{life_cycle::LifeCycle, report::Report};
use crate::{
    cluster::pod::PodId,
    drivers::store::Store,
    host::{
        HostError,
        content::Content,
        exec::runner::Runner,
        files, mount,
        process::{self, namespaces},
    },
    protocol::{
        call::Sizes,
        driver::{Program, Settings},
        open,
        options::{MountContext, Secrets},
    },
    state::{
        layout::Layout,
        volume::{CommandInputs, VolumeSpec},
    },
    support::{lock, redact::Redactor},
};

const VOLUME_NAME: &str = "flexor-check";
const PROVISIONED_BYTES: i64 = 1 << 30;

pub enum Subject {
    Executable(PathBuf),
    /// `root` is a folder that has the files of the FlexDriver's root image.
    Manifest {
        manifest: Box<Manifest>,
        root: Option<PathBuf>,
    },
}

/// The driver to check, and the volume to check it with.
pub struct Check {
    pub name: DriverName,
    pub subject: Subject,
    /// The kubelet runs the driver itself, so it has to keep the kubelet's stricter rules too.
    pub is_run_by_kubelet: bool,
    pub options: BTreeMap<String, String>,
    pub secrets: Secrets,
    pub assume_blank: bool,
    pub refresh_seconds: Option<u32>,
    pub fs_type: String,
    pub fs_group: Option<u32>,
    pub read_only: bool,
    pub verify_mount: bool,
    pub grow: Option<Sizes>,
    /// The storage exists already, so `provision` and `delete` do not run.
    pub is_static: bool,
    pub timeout: Duration,
    pub is_text: bool,
}

impl Check {
    /// Prints the report, and returns whether the driver passed. `interruption` returns a future
    /// that completes on Ctrl-C.
    pub fn run<F: Future<Output = ()>>(
        self,
        interruption: fn() -> std::io::Result<F>,
    ) -> anyhow::Result<bool> {
        namespaces::isolate_mounts()?;
        // As a subreaper, this process becomes the parent of any daemons that the driver leaves, so
        // it can kill them.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let root = std::env::temp_dir()
            .canonicalize()?
            .join(format!("flexor-check-{:016x}", fastrand::u64(..)));
        std::fs::create_dir(&root).with_context(|| format!("cannot create {}", root.display()))?;
        // Under /tmp, the state folder has the same depth as /var/lib/kubelet. That matters to drivers
        // that pick a path component by its position from the left.
        let layout = Layout {
            run: root.join("run"),
            ..Layout::without_kubelet(&root.join("state"))
        };
        let mut life_cycle = self
            .prepare(&layout, &root)
            .inspect_err(|_| drop(life_cycle::remove_own_files(&layout, &root)))?;
        let report = life_cycle.report.clone();
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            tokio::select! {
                () = interruption()? => lock(&report).fault("interrupted: what the driver attached may still be attached"),
                () = life_cycle.run() => {}
                outcome = process::reap_orphans() => outcome?,
            }
            anyhow::Ok(())
        })?;
        life_cycle.clean_up(&root);
        let report = lock(&report);
        report.finish()?;
        Ok(report.passed())
    }

    fn prepare(self, layout: &Layout, root: &Path) -> anyhow::Result<LifeCycle> {
        files::create_folders(&layout.state, 0o750)?;
        files::ensure_private_tmpfs(&layout.run)?;
        let mut redactor = Redactor::for_author();
        redactor.learn(&self.secrets.0);
        let mut report = Report::new(
            &self.name,
            redactor.clone(),
            self.is_text,
            self.is_run_by_kubelet,
        );
        let program = self.program(layout, root, &mut report)?;
        report.has_replies = !program.commands.are_a_driver();
        let report = Arc::new(Mutex::new(report));
        let observed = report.clone();
        let node = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        let provisions = !self.is_static && program.commands.has(Verb::Provision);
        let inputs = CommandInputs {
            volume: VOLUME_NAME.to_owned(),
            bytes: (self.grow.map(|sizes| sizes.old)).or(provisions.then_some(PROVISIONED_BYTES)),
            refresh_seconds: self.refresh_seconds,
            ..CommandInputs::default()
        };
        let settings = Settings {
            verify_mount: self.verify_mount,
            redactor,
            inputs: Some(inputs),
            observer: Some(Arc::new(move |arguments, outcome, took| {
                lock(&observed).call(arguments, outcome, took)
            })),
            ..Settings::new(
                self.name,
                program,
                layout,
                &node,
                self.timeout,
                layout.state.join("lock"),
            )
        };
        let pod = PodId {
            namespace: "default".into(),
            name: "flexor-check".into(),
            uid: format!("{:08x}-0000-4000-8000-000000000000", fastrand::u32(..)),
        };
        Ok(LifeCycle {
            driver: open(settings),
            requires: match self.subject {
                Subject::Manifest { manifest, .. } => manifest.revision.requires,
                Subject::Executable(_) => vec![],
            },
            volume: VolumeSpec {
                name: VOLUME_NAME.into(),
                namespace: Some(pod.namespace.clone()),
                fs_type: self.fs_type,
                read_only: self.read_only,
                options: self.options,
            },
            context: MountContext {
                pod,
                service_account: "default".into(),
                fs_group: self.fs_group,
                secrets: self.secrets,
            },
            assume_blank: self.assume_blank,
            grow: self.grow,
            provisions,
            layout: layout.clone(),
            report,
        })
    }

    fn program(
        &self,
        layout: &Layout,
        scratch: &Path,
        report: &mut Report,
    ) -> anyhow::Result<Program> {
        let environment = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let runner = Runner::unisolated(environment.collect());
        let (manifest, root) = match &self.subject {
            Subject::Manifest { manifest, root } => (manifest, root),
            Subject::Executable(executable) => {
                if rustix::fs::access(executable, rustix::fs::Access::EXEC_OK).is_err()
                    && !mount::is_noexec(executable)
                {
                    make_executable(executable, scratch)?;
                    report.note("the file is not executable. Flexor makes a driver executable when it installs it");
                }
                return Ok(Program {
                    executable: executable.clone(),
                    commands: Commands::default(),
                    runner: Arc::new(runner),
                });
            }
        };
        let (store, id) = (Store(layout.drivers()), manifest.revision.id());
        // Unpacking a download needs a runtime with a worker thread.
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()?;
        runtime.block_on(manifest.store(&store, runner.environment()))?;
        if manifest.revision.root.is_some() && root.is_none() {
            report.note("the driver runs with this machine's tools. To use its root image, unpack that and pass --root");
        }
        match root {
            Some(root) => store.program_in(
                &id,
                &self.name,
                &runner,
                layout,
                root.clone(),
                BTreeMap::new(),
            ),
            None => store.program_without_root(&id, &self.name, &runner),
        }
        .context("the driver's files cannot be read back")
    }
}

/// Bind-mounts an executable copy over the file, only in this mount namespace. The driver keeps its
/// path and the files beside it.
fn make_executable(driver: &Path, scratch: &Path) -> Result<(), HostError> {
    let copy = scratch.join("driver");
    files::write_new(&copy, Content::File(driver.to_owned()).open()?, 0o755)?;
    mount::bind(&copy, driver)?;
    files::remove_file(&copy)
}
